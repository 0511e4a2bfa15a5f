#include "deploy/cli/status.h"

#include <google/protobuf/util/json_util.h>

#include <algorithm>
#include <iostream>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"

namespace tandem {
namespace {

double Percent(uint64_t part, uint64_t whole) {
  return whole == 0 ? 0 : 100 * static_cast<double>(part) / static_cast<double>(whole);
}

std::string AsTable(const v1::GetStatusResponse& status) {
  std::string text = absl::StrFormat(
      "%s%s: %d running, %d queued\n"
      "%d prompt tokens (%.0f%% cached), %d completion tokens, %d drafted (%.0f%% accepted), "
      "%d migrations\nTandem %s%s\n\n",
      status.model(), status.draining() ? " (draining)" : "", status.running_requests(),
      status.queued_requests(), status.prompt_tokens(),
      Percent(status.cached_tokens(), status.prompt_tokens()), status.completion_tokens(),
      status.drafted_tokens(), Percent(status.accepted_tokens(), status.drafted_tokens()),
      status.migrations(), status.tandem_version(),
      status.hub_commit().empty() ? "" : ", hub commit " + status.hub_commit());
  absl::StrAppendFormat(&text, "%-22s %-11s %7s %6s %5s  %s\n", "REPLICA", "STATE", "RUNNING",
                        "QUEUED", "CACHE", "FINGERPRINT");
  for (const v1::ReplicaStatus& replica : status.replicas()) {
    const std::string name(v1::ReplicaState_Name(replica.state()));
    absl::StrAppendFormat(&text, "%-22s %-11s %7d %6d %4.0f%%  %s%s\n", replica.address(),
                          absl::AsciiStrToLower(absl::StripPrefix(name, "REPLICA_STATE_")),
                          replica.running_requests(), replica.queued_requests(),
                          Percent(replica.held_tokens(), replica.cache_tokens()),
                          replica.fingerprint(), replica.refusal());
  }
  return text;
}

}  // namespace

absl::Status PrintStatus(const std::string& server, const ClientOptions& options, bool json) {
  ASSIGN_OR_RETURN(const std::unique_ptr<Client> client, Client::Connect(server, options));
  ASSIGN_OR_RETURN(const v1::GetStatusResponse status, client->GetStatus());
  std::string text = json ? "" : AsTable(status);
  if (json) {
    RETURN_IF_ERROR(
        google::protobuf::util::MessageToJsonString(status, &text,
                                                    {.add_whitespace = true,
                                                     .always_print_fields_with_no_presence = true,
                                                     .preserve_proto_field_names = true}));
  }
  std::cout << text << std::flush;
  if (status.draining()) return absl::UnavailableError("the router is shutting down");
  if (std::ranges::count(status.replicas(), v1::REPLICA_STATE_READY, &v1::ReplicaStatus::state) ==
      0) {
    return absl::UnavailableError("no replica is ready");
  }
  return absl::OkStatus();
}

}  // namespace tandem
