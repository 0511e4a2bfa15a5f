#include "worker/run.h"

#include <grpcpp/health_check_service_interface.h>

#include <csignal>
#include <cstdlib>
#include <functional>
#include <iostream>
#include <mutex>
#include <thread>
#include <utility>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "engine/parallel/group_communicator.h"
#include "worker/ranks/mirror.h"
#include "worker/service/service.h"

namespace tandem {
namespace {

// How long the leader of a failed group stays, so that health checks can see why it goes.
constexpr std::chrono::seconds kUnhealthyFor(2);

// Ends the process when its group fails, whatever the other threads are doing.
class Supervisor {
 public:
  explicit Supervisor(RankGroup& group) : group_(group), thread_([this] { Run(); }) {}
  ~Supervisor() { group_.Stop(); }

  RankGroup& group() { return group_; }

  // Sets what is done first.
  void BeforeExit(std::function<void()> action) {
    const std::lock_guard lock(mutex_);
    action_ = std::move(action);
  }

 private:
  void Run() {
    const absl::Status end = group_.AwaitEnd();
    if (absl::IsCancelled(end)) return;
    const int code = ExitCode(end);
    const std::lock_guard lock(mutex_);
    if (action_) action_();
    std::_Exit(code);
  }

  RankGroup& group_;
  std::mutex mutex_;
  std::function<void()> action_;
  std::jthread thread_;
};

// What a rank keeps from its start to its end.
struct Rank {
  const RankOptions& options;
  std::string stamp;  // Of the checkpoint, before anything was read.
  ModelIdentity identity;
  std::unique_ptr<AdminServer> admin;
};

// `supervisor` is null for a rank that is alone.
absl::Status ServeRouters(const Rank& rank, const LoadedEngine& loaded, Supervisor* supervisor) {
  const RankOptions& options = rank.options;
  if (options.task) return options.task(*loaded.engine);
  const EngineInfo& info = loaded.engine->info();
  LOG(INFO) << info.architecture << " as " << loaded.numeric_class << ": context "
            << info.context_length << ", cache " << info.cache_tokens << " tokens";
  const auto sound = [=] { return supervisor == nullptr || supervisor->group().Intact(); };
  const auto give_up = [=](const absl::Status& why) {
    if (supervisor == nullptr) std::_Exit(ExitCode(why));
    supervisor->group().Fail(why);
  };
  WorkerService service(loaded, {rank.identity, options.stall_limit, sound, give_up});
  ASSIGN_OR_RETURN(const Listener listener,
                   Listen(options.host, options.port, service,
                          ListenOptions{.tls = options.tls.get(), .pings = true}));
  grpc::HealthCheckServiceInterface& health = *listener.server->GetHealthCheckService();
  const std::shared_ptr<void> vitals =
      rank.admin->Attach({.ready = [&] { return service.accepting(); },
                          .live = [&] { return !service.stalled(); },
                          .metrics = [&] { return service.Metrics(); }});
  if (supervisor != nullptr) {
    supervisor->BeforeExit([&] {
      health.Shutdown();
      service.Close();
      std::this_thread::sleep_for(kUnhealthyFor);
    });
  }
  const auto keep_watch = [&, healthy = true]() mutable {
    if (service.accepting() != healthy) health.SetServingStatus(healthy = !healthy);
    return supervisor != nullptr && supervisor->group().drain_asked();
  };
  const auto begin_drain = [&] {
    health.Shutdown();
    service.Drain();
  };
  listener.AnnounceAndServe({.limit = options.drain_limit,
                             .begin = begin_drain,
                             .finished = [&] { return service.drained(); },
                             .asked = keep_watch});
  if (supervisor != nullptr) supervisor->BeforeExit(nullptr);
  return absl::OkStatus();
}

// The leader needs all its ranks to finish its streams, so SIGTERM only asks it to.
absl::Status FollowLeader(const Rank& rank, Engine& engine, RankGroup& group) {
  const std::shared_ptr<void> vitals = rank.admin->Attach({});
  CatchStopSignals();
  const std::jthread listener([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      const int signals = AwaitStopSignal(std::chrono::milliseconds(100));
      if (signals > 1) std::_Exit(0);
      if (signals == 1) group.AskToDrain();
    }
  });
  std::cout << "following " << rank.options.leader << '\n' << std::flush;
  const absl::Status end = Follow(engine, group);
  return absl::IsCancelled(end) ? absl::OkStatus() : end;
}

absl::StatusOr<ModelIdentity> Identify(const std::filesystem::path& folder, const LoadOptions& load,
                                       const std::stop_token& stop = {}) {
  return load.synthetic_weights ? ModelIdentity::OfSynthetic(folder)
                                : ModelIdentity::Of(folder, stop);
}

// The weights were read twice, to be hashed and to be loaded, and must have been the same.
absl::Status CheckIdentified(const Rank& rank, const std::filesystem::path& folder) {
  if (!rank.identity.weights.empty() && CheckpointStamp(folder) == rank.stamp) {
    return absl::OkStatus();
  }
  return absl::AbortedError(
      absl::StrCat("the files in ", folder.string(),
                   " changed, or could not be read, while loading; start again"));
}

absl::StatusOr<std::unique_ptr<RankGroup>> FormGroup(const RankOptions& options, Terms terms) {
  const auto announce = [](const HostPort& address) {
    std::cout << "leading on " << address.ToString() << '\n' << std::flush;
  };
  const std::chrono::milliseconds timeout(static_cast<int>(1000 * options.timeout_seconds));
  return RankGroup::Form({.rank = options.rank,
                          .size = options.size,
                          .leader = *HostPort::Parse(options.leader),
                          .terms = std::move(terms),
                          .timeout = timeout,
                          .tls = options.tls,
                          .on_listening = announce});
}

absl::Status RunInGroup(const Rank& rank, const std::filesystem::path& folder,
                        const std::shared_ptr<Backend>& backend, LoadOptions load,
                        Supervisor& supervisor) {
  RankGroup& group = supervisor.group();
  ASSIGN_OR_RETURN(load.ranks, NewGroupCommunicator(group, *backend));
  ASSIGN_OR_RETURN(LoadedEngine loaded, LoadEngine(folder, backend, load));
  RETURN_IF_ERROR(CheckIdentified(rank, folder));
  if (group.rank() > 0) return FollowLeader(rank, *loaded.engine, group);
  loaded.engine = Lead(std::move(loaded.engine), group);
  RETURN_IF_ERROR(ServeRouters(rank, loaded, &supervisor));
  group.Stop();
  return absl::OkStatus();
}

}  // namespace

absl::Status RankOptions::Check() const {
  if (rank >= size) {
    return absl::InvalidArgumentError(absl::StrCat(
        "--rank is ", rank, "; it must be less than --tensor-parallel, which is ", size));
  }
  if (rank == 0 && port < 0) return absl::InvalidArgumentError("--port is required");
  if (size == 1) return absl::OkStatus();
  const std::optional<HostPort> endpoint = HostPort::Parse(leader);
  if (endpoint && (rank == 0 || endpoint->port > 0)) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "--leader is '", leader, "'; it must be the HOST:PORT where rank 0 waits for the others"));
}

absl::Status RunRank(const RankOptions& options, const std::filesystem::path& folder,
                     const std::shared_ptr<Backend>& backend, LoadOptions load, Terms flags) {
  Rank rank = {options, CheckpointStamp(folder)};
  ASSIGN_OR_RETURN(rank.admin, AdminServer::Start(options.host, options.admin_port));
  if (options.size == 1) {
    // Weights that have not been hashed before are hashed while they load.
    absl::StatusOr<ModelIdentity> identity;
    std::jthread hasher(
        [&](const std::stop_token& stop) { identity = Identify(folder, load, stop); });
    ASSIGN_OR_RETURN(const LoadedEngine loaded, LoadEngine(folder, backend, load));
    hasher.join();
    ASSIGN_OR_RETURN(rank.identity, std::move(identity));
    RETURN_IF_ERROR(CheckIdentified(rank, folder));
    return ServeRouters(rank, loaded, nullptr);
  }
  // Only the leader has anything to finish.
  if (options.rank > 0) {
    for (const int number : {SIGINT, SIGTERM}) std::signal(number, [](int) { std::_Exit(0); });
  }
  Terms terms = std::move(flags);
  terms["--tensor-parallel"] = absl::StrCat(options.size);
  terms["--rank-timeout-seconds"] = absl::StrCat(options.timeout_seconds);
  terms["the device's numeric class"] = backend->numeric_class();
  terms["the protocol's version"] = absl::StrCat(kRankProtocolVersion);
  ASSIGN_OR_RETURN(rank.identity, Identify(folder, load));
  terms["the model's hash"] = rank.identity.hash();
  terms["--draft"] = "not given";
  if (!load.draft.empty()) {
    ASSIGN_OR_RETURN(const ModelIdentity drafter, Identify(load.draft, load));
    terms["--draft"] = drafter.hash();
  }
  ASSIGN_OR_RETURN(const std::unique_ptr<RankGroup> group, FormGroup(options, std::move(terms)));
  Supervisor supervisor(*group);
  const absl::Status status = RunInGroup(rank, folder, backend, std::move(load), supervisor);
  if (!status.ok()) group->Fail(status);
  return status;
}

}  // namespace tandem
