#include "proto/runtime/admin_server.h"

#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <iostream>
#include <list>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace tandem {
namespace {

constexpr int kPollMilliseconds = 50;
constexpr size_t kMaxRequestBytes = 1 << 14;
constexpr size_t kMaxVisitors = 64;  // More push the oldest out.

struct Visitor {
  Socket socket;
  std::string request;
  std::string reply;  // What is left of it.
};

std::string Reply(std::string_view status, std::string_view body) {
  return absl::StrCat("HTTP/1.1 ", status, "\r\nContent-Type: text/plain; version=0.0.4\r\n",
                      "Content-Length: ", body.size(), "\r\nConnection: close\r\n\r\n", body);
}

std::string Verdict(bool well) {
  return well ? Reply("200 OK", "ok\n") : Reply("503 Service Unavailable", "no\n");
}

}  // namespace

absl::StatusOr<std::unique_ptr<AdminServer>> AdminServer::Start(const std::string& host, int port) {
  auto server = std::make_unique<AdminServer>();
  if (port < 0) return server;
  const std::string bare(absl::StripSuffix(absl::StripPrefix(host, "["), "]"));
  ASSIGN_OR_RETURN(server->door_, Socket::Listen({bare, port}), _ << "see --admin-port");
  std::cout << "admin on " << server->door_.local().ToString() << '\n' << std::flush;
  server->thread_ = std::jthread(std::bind_front(&AdminServer::Serve, server.get()));
  return server;
}

std::shared_ptr<void> AdminServer::Attach(Vitals vitals) {
  const std::lock_guard lock(mutex_);
  vitals_ = std::move(vitals);
  return {this, [](AdminServer* self) {
            const std::lock_guard inner(self->mutex_);
            self->vitals_.reset();
          }};
}

void AdminServer::Serve(const std::stop_token& stop) {
  // Returns whether the visit is over.
  const auto attend = [&](Visitor& visitor) {
    if (visitor.reply.empty()) {
      std::array<char, 4096> bytes;
      const ssize_t count = recv(visitor.socket.fd(), bytes.data(), bytes.size(), 0);
      if (count <= 0) return count == 0 || errno != EAGAIN;
      visitor.request.append(bytes.data(), count);
      if (!absl::StrContains(visitor.request, "\r\n\r\n")) {
        return visitor.request.size() > kMaxRequestBytes;
      }
      visitor.reply = Answer(visitor.request);
    }
    const ssize_t sent =
        send(visitor.socket.fd(), visitor.reply.data(), visitor.reply.size(), MSG_NOSIGNAL);
    return sent < 0 ? errno != EAGAIN : visitor.reply.erase(0, sent).empty();
  };
  std::list<Visitor> visitors;
  while (!stop.stop_requested()) {
    std::vector<pollfd> events = {{.fd = door_.fd(), .events = POLLIN}};
    for (const Visitor& visitor : visitors) {
      events.push_back(
          {visitor.socket.fd(), visitor.reply.empty() ? short{POLLIN} : short{POLLOUT}});
    }
    poll(events.data(), events.size(), kPollMilliseconds);
    if (std::optional<Socket> socket = door_.Accept()) visitors.push_back({*std::move(socket)});
    visitors.remove_if(attend);
    if (visitors.size() > kMaxVisitors) visitors.pop_front();
  }
}

std::string AdminServer::Answer(std::string_view request) {
  if (!absl::ConsumePrefix(&request, "GET ")) return Reply("405 Method Not Allowed", "use GET\n");
  const std::string_view path = request.substr(0, request.find_first_of(" ?"));
  const std::lock_guard lock(mutex_);
  if (path == "/startupz") return Verdict(vitals_.has_value());
  if (path == "/readyz") return Verdict(vitals_ && vitals_->ready());
  if (path == "/livez") return Verdict(!vitals_ || vitals_->live());
  if (path == "/metrics") return Reply("200 OK", vitals_ ? vitals_->metrics() : "");
  return Reply("404 Not Found", "the paths are /startupz, /readyz, /livez and /metrics\n");
}

}  // namespace tandem
