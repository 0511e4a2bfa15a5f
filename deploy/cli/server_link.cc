#include "deploy/cli/server_link.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_split.h"

namespace tandem {

absl::StatusOr<std::unique_ptr<ServerLink>> ServerLink::Open(const ServerChoice& choice) {
  ServerOptions own = choice.private_server;
  std::filesystem::path folder;
  if (!own.model.name.empty()) {
    RETURN_IF_ERROR(CheckPorts(own));
    ASSIGN_OR_RETURN(folder, LocateModels(own));
  }
  auto link = std::make_unique<ServerLink>();
  link->addresses_ = absl::StrSplit(choice.server, ',');
  link->client_options_ = choice.client;
  if (!folder.empty()) {
    ASSIGN_OR_RETURN(link->server_, LocalServer::Start(own, folder, link->interrupts_));
    link->addresses_ = {link->server_->address()};
    link->client_options_ = {.api_key = choice.client.api_key,
                             .tls = own.router_flags["--tls-cert"].has_value(),
                             .own_child = true};
  }
  RETURN_IF_ERROR(link->Connect());
  return link;
}

absl::Status ServerLink::Reconnect() {
  std::ranges::rotate(addresses_, addresses_.begin() + 1);
  return Connect();
}

absl::Status ServerLink::Check() {
  return server_ != nullptr ? server_->Watch(absl::ZeroDuration()) : interrupts_.Check();
}

absl::Status ServerLink::Connect() {
  for (size_t left = addresses_.size();; std::ranges::rotate(addresses_, addresses_.begin() + 1)) {
    absl::StatusOr<std::unique_ptr<Client>> client =
        Client::Connect(addresses_[0], client_options_);
    if (client.ok()) {
      client_ = *std::move(client);
      return absl::OkStatus();
    }
    if (--left == 0 || !IsLostConnection(client.status())) return client.status();
  }
}

}  // namespace tandem
