#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "deploy/cli/client.h"
#include "deploy/cli/interrupts.h"
#include "deploy/cli/serve.h"

namespace tandem {

// The server that a command talks to.
struct ServerChoice {
  std::string server;  // One router, or several with commas between.
  ClientOptions client;
  ServerOptions private_server;  // Used instead of `server` if it names a model.
};

// A command's connection to its server, which it starts and stops if that is a private one. It
// takes over the process's signals, so open it before any thread.
class ServerLink {
 public:
  static absl::StatusOr<std::unique_ptr<ServerLink>> Open(const ServerChoice& choice);

  Client& client() { return *client_; }
  Interrupts& interrupts() { return interrupts_; }
  LocalServer* private_server() { return server_.get(); }  // Null with a running server.
  size_t routers() const { return addresses_.size(); }

  // Replaces the client by one of the next router that answers, which may be the same one.
  absl::Status Reconnect();
  // Fails after a signal, or the end of the private server.
  absl::Status Check();

 private:
  // Connects to the first address that answers, and moves it to the front of the list.
  absl::Status Connect();

  Interrupts interrupts_;
  std::unique_ptr<LocalServer> server_;
  std::vector<std::string> addresses_;
  ClientOptions client_options_;
  std::unique_ptr<Client> client_;
};

}  // namespace tandem
