#pragma once

#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "tandem/v1/inference.pb.h"

namespace tandem {

struct ClientOptions {
  std::string api_key;
  bool tls = false;
  std::string tls_authority;  // A PEM file to trust in place of the system's. It implies `tls`.
  bool own_child = false;     // The server's certificate is not checked, since we started it.
};

// Whether another try, perhaps at another router, may succeed.
bool IsLostConnection(const absl::Status& status);

// A connection to a router that carries any number of streams on the caller's one thread.
class Client {
 public:
  struct StreamHandlers {
    std::function<void(const v1::GenerateResponse&)> on_response;
    std::function<void(const absl::Status&)> on_end;  // May start another stream.
  };

  // Fails within seconds if nothing speaks gRPC at `address`, which is HOST:PORT.
  static absl::StatusOr<std::unique_ptr<Client>> Connect(const std::string& address,
                                                         const ClientOptions& options = {});
  ~Client();  // Cancels the open streams without calling their handlers.

  // Whether the standard health check answers SERVING.
  bool IsServing();
  absl::StatusOr<v1::GetModelResponse> GetModel();
  absl::StatusOr<v1::GetStatusResponse> GetStatus();

  // Begins a StreamGenerate call. Its handlers run inside Poll.
  void Start(const v1::GenerateRequest& request, StreamHandlers handlers);
  // Begins a Post call, which counts as a stream. `on_end` runs inside Poll. `request_id` is what
  // the server's log will call it.
  void Post(const v1::PostRequest& request, const std::string& request_id,
            std::function<void(absl::StatusOr<v1::PostResponse>)> on_end);
  // Handles one event of a stream, if there is one within `timeout`.
  void Poll(absl::Duration timeout);
  // The open streams will end as Cancelled.
  void CancelAll();
  int open_streams() const;

 private:
  struct State;
  explicit Client(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace tandem
