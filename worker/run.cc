#include "worker/run.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "engine/parallel/group_communicator.h"
#include "proto/runtime/admin_server.h"
#include "proto/runtime/logging.h"
#include "worker/follow.h"
#include "worker/identify.h"
#include "worker/ranks/step_relay.h"
#include "worker/serve.h"
#include "worker/supervisor.h"

namespace tandem {
namespace {

// What every way of running starts from.
struct Startup {
  const RankOptions& options;
  const std::filesystem::path& folder;
  const std::shared_ptr<Backend>& backend;
  AdminServer& admin;
  std::string stamp;  // Of the checkpoint, before any weight was read.
};

// Announces how much of its weights this rank has read, which `tandem serve` shows as a bar.
absl::StatusOr<LoadedEngine> LoadWithProgress(const Startup& startup, LoadOptions load) {
  constexpr absl::Duration kInterval = absl::Milliseconds(500);
  uint64_t values_read = 0;
  int announced = 0;
  absl::Time announced_at = absl::Now();
  load.on_read = [&](uint64_t values) {
    values_read += values;
    // The plan is of the first rank of its stage, and another rank may have a little more.
    const int percent = std::min<uint64_t>(100 * values_read / startup.options.parameters, 100);
    if (percent == announced || (percent < 100 && absl::Now() - announced_at < kInterval)) return;
    announced = percent;
    announced_at = absl::Now();
    Announce(absl::StrCat("loaded ", percent, "%"));
  };
  return LoadEngine(startup.folder, startup.backend, load);
}

absl::Status RunAlone(const Startup& startup, const LoadOptions& load) {
  // Weights that have not been hashed before are hashed while they load.
  absl::StatusOr<ModelIdentity> identity;
  std::jthread hasher(
      [&](const std::stop_token& stop) { identity = IdentifyModel(startup.folder, load, stop); });
  ASSIGN_OR_RETURN(const LoadedEngine loaded, LoadWithProgress(startup, load));
  hasher.join();
  RETURN_IF_ERROR(identity.status());
  RETURN_IF_ERROR(CheckUnchanged(startup.folder, startup.stamp, *identity));
  return ServeRouters(startup.options, *identity, loaded, startup.admin, /*supervisor=*/nullptr);
}

// Adds to the flags in `terms` all else that must be equal on all ranks.
absl::StatusOr<Terms> CompleteTerms(Terms terms, const Startup& startup, const LoadOptions& load,
                                    const ModelIdentity& identity) {
  terms["--tensor-parallel"] = absl::StrCat(startup.options.stage_size);
  terms["--pipeline-parallel"] = absl::StrCat(startup.options.stages);
  terms["--rank-timeout-seconds"] = absl::StrCat(startup.options.timeout_seconds);
  terms["the device's numeric class"] = startup.backend->numeric_class();
  terms["the protocol's version"] = absl::StrCat(kRankProtocolVersion);
  terms["the model's hash"] = identity.hash();
  terms["--draft"] = load.drafts_with_mtp ? "mtp" : "not given";
  if (!load.draft.empty()) {
    ASSIGN_OR_RETURN(const ModelIdentity drafter, IdentifyModel(load.draft, load));
    terms["--draft"] = drafter.hash();
  }
  return terms;
}

absl::StatusOr<std::unique_ptr<RankGroup>> FormGroup(const RankOptions& options, Terms terms) {
  const auto announce = [](const HostPort& address) {
    Announce("leading on " + address.ToString());
  };
  const std::chrono::milliseconds timeout(static_cast<int>(1000 * options.timeout_seconds));
  return RankGroup::Form({.rank = options.rank,
                          .size = options.size(),
                          .stages = options.stages,
                          .leader = *HostPort::Parse(options.leader),
                          .terms = std::move(terms),
                          .timeout = timeout,
                          .tls = options.tls,
                          .on_listening = announce});
}

absl::Status LoadShardAndRun(const Startup& startup, LoadOptions load,
                             const ModelIdentity& identity, Supervisor& supervisor) {
  RankGroup& group = supervisor.group();
  ASSIGN_OR_RETURN(load.ranks, NewGroupCommunicator(group, *startup.backend));
  const std::string& pool = startup.options.memory_pool;
  ASSIGN_OR_RETURN(const std::vector<std::string> pools, group.Exchange(pool));
  if (!pool.empty()) load.limits.memory_sharers = std::ranges::count(pools, pool);
  ASSIGN_OR_RETURN(const LoadedEngine loaded, LoadWithProgress(startup, load));
  RETURN_IF_ERROR(CheckUnchanged(startup.folder, startup.stamp, identity));
  if (group.rank() > 0) {
    const auto run_steps = [&] { return FollowSteps(*loaded.engine, group); };
    return FollowLeader(startup.options.leader, group, startup.admin, run_steps);
  }
  loaded.engine->Lead(NewStepRelay(group));
  RETURN_IF_ERROR(ServeRouters(startup.options, identity, loaded, startup.admin, &supervisor));
  group.Stop();
  return absl::OkStatus();
}

absl::Status RunInGroup(const Startup& startup, LoadOptions load, Terms flags) {
  if (startup.options.rank > 0) ExitOnStopSignals();
  ASSIGN_OR_RETURN(const ModelIdentity identity, IdentifyModel(startup.folder, load));
  ASSIGN_OR_RETURN(Terms terms, CompleteTerms(std::move(flags), startup, load, identity));
  ASSIGN_OR_RETURN(const std::unique_ptr<RankGroup> group,
                   FormGroup(startup.options, std::move(terms)));
  Supervisor supervisor(*group);
  const absl::Status status = LoadShardAndRun(startup, std::move(load), identity, supervisor);
  if (!status.ok()) group->Fail(status);
  return status;
}

}  // namespace

absl::Status RunRank(const RankOptions& options, const std::filesystem::path& folder,
                     const std::shared_ptr<Backend>& backend, LoadOptions load, Terms flags) {
  std::string stamp = CheckpointStamp(folder);
  ASSIGN_OR_RETURN(const std::unique_ptr<AdminServer> admin,
                   AdminServer::Start(options.host, options.admin_port));
  const Startup startup = {options, folder, backend, *admin, std::move(stamp)};
  if (options.size() == 1) return RunAlone(startup, load);
  return RunInGroup(startup, std::move(load), std::move(flags));
}

}  // namespace tandem
