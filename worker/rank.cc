#include "worker/rank.h"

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
#include "engine/ranks/group_communicator.h"
#include "engine/ranks/mirror.h"
#include "engine/ranks/model_checks.h"
#include "proto/serving.h"
#include "worker/service.h"

namespace tandem {
namespace {

// Raise it whenever what ranks say to each other changes.
constexpr int kProtocolVersion = 2;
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

// `supervisor` is null for a rank that is alone.
absl::Status ServeRouters(const RankOptions& options, const LoadedEngine& loaded,
                          Supervisor* supervisor) {
  if (options.task) return options.task(*loaded.engine);
  const EngineInfo& info = loaded.engine->info();
  LOG(INFO) << info.architecture << " as " << loaded.numeric_class << ": context "
            << info.context_length << ", cache " << info.cache_tokens << " tokens";
  WorkerService service(loaded, [=] { return !supervisor || supervisor->group().Intact(); });
  ASSIGN_OR_RETURN(const Listener listener,
                   Listen(options.host, options.port, service, kMaxSessionMessageBytes));
  if (supervisor != nullptr) {
    supervisor->BeforeExit([&] {
      listener.server->GetHealthCheckService()->Shutdown();
      service.Close();
      std::this_thread::sleep_for(kUnhealthyFor);
    });
  }
  listener.AnnounceAndServe();
  if (supervisor != nullptr) supervisor->BeforeExit(nullptr);
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Link>> FormGroup(const RankOptions& options, const Terms& terms) {
  const Endpoint leader = *Endpoint::Parse(options.leader);
  if (options.rank > 0) {
    std::vector<Link> links(options.size);
    ASSIGN_OR_RETURN(links[0], JoinLeader(leader, options.rank, terms));
    return links;
  }
  ASSIGN_OR_RETURN(const Socket door, Socket::Listen(leader), _ << "see --leader");
  std::cout << "leading on " << door.local().ToString() << '\n' << std::flush;
  return AwaitFollowers(door, options.size, terms);
}

absl::Status RunInGroup(const RankOptions& options, const std::filesystem::path& folder,
                        const std::shared_ptr<Backend>& backend, LoadOptions load,
                        Supervisor& supervisor) {
  RankGroup& group = supervisor.group();
  ASSIGN_OR_RETURN(load.ranks, NewGroupCommunicator(group, *backend));
  ASSIGN_OR_RETURN(LoadedEngine loaded, LoadEngine(folder, backend, load));
  if (options.rank == 0) {
    loaded.engine = Lead(std::move(loaded.engine), group);
    RETURN_IF_ERROR(ServeRouters(options, loaded, &supervisor));
    group.Stop();
    return absl::OkStatus();
  }
  std::cout << "following " << options.leader << '\n' << std::flush;
  const absl::Status end = Follow(*loaded.engine, group);
  return absl::IsCancelled(end) ? absl::OkStatus() : end;
}

}  // namespace

absl::Status RankOptions::Check() const {
  if (rank >= size) {
    return absl::InvalidArgumentError(absl::StrCat(
        "--rank is ", rank, "; it must be less than --tensor-parallel, which is ", size));
  }
  if (rank == 0 && port < 0) return absl::InvalidArgumentError("--port is required");
  if (size == 1) return absl::OkStatus();
  const std::optional<Endpoint> endpoint = Endpoint::Parse(leader);
  if (endpoint && (rank == 0 || endpoint->port > 0)) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "--leader is '", leader, "'; it must be the HOST:PORT where rank 0 waits for the others"));
}

absl::Status RunRank(const RankOptions& options, const std::filesystem::path& folder,
                     const std::shared_ptr<Backend>& backend, LoadOptions load, Terms flags) {
  if (options.size == 1) {
    ASSIGN_OR_RETURN(const LoadedEngine loaded, LoadEngine(folder, backend, load));
    return ServeRouters(options, loaded, nullptr);
  }
  // Only the leader has anything to finish.
  if (options.rank > 0) {
    for (const int number : {SIGINT, SIGTERM}) std::signal(number, [](int) { std::_Exit(0); });
  }
  Terms terms = std::move(flags);
  terms["--tensor-parallel"] = absl::StrCat(options.size);
  terms["--rank-timeout-seconds"] = absl::StrCat(options.timeout_seconds);
  terms["the device's numeric class"] = backend->numeric_class();
  terms["the protocol's version"] = absl::StrCat(kProtocolVersion);
  ASSIGN_OR_RETURN(terms["the model's hash"], SampleModel(folder));
  terms["--draft"] = "not given";
  if (!load.draft.empty()) {
    ASSIGN_OR_RETURN(terms["--draft"], SampleModel(load.draft));
  }
  ASSIGN_OR_RETURN(std::vector<Link> links, FormGroup(options, terms));

  RankGroup group(options.rank, std::move(links),
                  std::chrono::milliseconds(static_cast<int>(1000 * options.timeout_seconds)));
  Supervisor supervisor(group);
  const absl::Status status = RunInGroup(options, folder, backend, std::move(load), supervisor);
  if (!status.ok()) group.Fail(status);
  return status;
}

}  // namespace tandem
