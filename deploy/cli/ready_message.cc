#include "deploy/cli/ready_message.h"

#include <cerrno>
#include <iostream>
#include <map>
#include <nlohmann/json.hpp>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "proto/runtime/logging.h"

namespace tandem {
namespace {

bool IsWildcard(const HostPort& address) {
  return address.host == "0.0.0.0" || address.host == "::";
}

// Each device once, with the number of its workers if it has several.
std::vector<std::string> CountDevices(const std::vector<std::string>& devices) {
  std::map<std::string, int> counts;
  for (const std::string& device : devices) ++counts[device];
  std::vector<std::string> lines;
  lines.reserve(counts.size());
  for (const auto& [device, count] : counts) {
    lines.push_back(count == 1 ? device
                               : absl::StrCat(device, ", for each of ", count, " workers"));
  }
  return lines;
}

std::string ChatCommand(const ReadyServer& server) {
  return absl::StrCat(server.has_keys ? "TANDEM_API_KEY=KEY " : "", program_invocation_name,
                      " chat --server ", LocalAddressOf(server.grpc).ToString(),
                      server.tls ? " --tls" : "");
}

}  // namespace

HostPort LocalAddressOf(const HostPort& address) {
  return IsWildcard(address) ? HostPort{"127.0.0.1", address.port} : address;
}

void PrintReady(const ReadyServer& server) {
  const HostPort http = LocalAddressOf(server.http);
  const std::string url = absl::StrCat(server.tls ? "https://" : "http://", http.ToString());
  const std::string grpc = LocalAddressOf(server.grpc).ToString();
  const std::string admin = "http://" + HostPort{http.host, server.admin_port}.ToString();
  if (LogsAsJson()) {
    Json fields = {
        {"model", server.model}, {"devices", server.devices}, {"http", url}, {"grpc", grpc}};
    if (server.admin_port >= 0) fields["admin"] = admin;
    return LogEvent("ready", fields);
  }
  std::string block = "\nTandem is ready.\n";
  const auto row = [&](std::string_view name, std::string_view value) {
    absl::StrAppendFormat(&block, "  %-8s%s\n", name, value);
  };
  row("Model", server.model);
  std::string_view heading = "Device";
  for (const std::string& line : CountDevices(server.devices))
    row(std::exchange(heading, ""), line);
  row("HTTP", absl::StrCat(url, "  (open it in a browser; OpenAI clients add /v1)"));
  row("gRPC", grpc);
  if (server.admin_port >= 0) row("Admin", admin);
  row("Access", absl::StrCat(IsWildcard(server.http) ? "all of this machine's addresses"
                                                     : server.http.host + " only",
                             server.has_keys ? ", with an API key" : ", with no API key"));
  row("Chat", ChatCommand(server));
  std::cerr << block + "\n";
}

}  // namespace tandem
