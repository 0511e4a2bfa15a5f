#include "worker/serve.h"

#include <grpcpp/health_check_service_interface.h>

#include <cstdlib>
#include <thread>
#include <utility>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "proto/runtime/serving.h"
#include "worker/kernel_check/kernel_check.h"
#include "worker/service/replica_info.h"
#include "worker/service/service.h"

namespace tandem {
namespace {

// How long the leader of a failed group stays, so that health checks can see why it goes.
constexpr std::chrono::seconds kUnhealthyFor(2);

}  // namespace

absl::Status ServeRouters(const RankOptions& options, const ModelIdentity& identity,
                          const LoadedEngine& loaded, AdminServer& admin, Supervisor* supervisor) {
  if (options.task) return options.task(*loaded.engine);
  const EngineInfo& info = loaded.engine->info();
  LOG(INFO) << info.architecture << " as " << loaded.numeric_class << ": context "
            << info.context_length << ", cache " << info.cache_tokens << " tokens";
  const auto group_intact = [=] { return supervisor == nullptr || supervisor->group().Intact(); };
  const auto on_device_failure = [=](const absl::Status& why) {
    if (supervisor == nullptr) std::_Exit(ExitCode(why));
    supervisor->group().Fail(why);
  };
  ASSIGN_OR_RETURN(std::unique_ptr<VersionKeeper> versions,
                   VersionKeeper::Create(*loaded.engine, identity,
                                         DescribeReplica(loaded, identity), options.versions));
  WorkerService service(*loaded.engine, std::move(versions),
                        {options.stall_limit, group_intact, on_device_failure});
  ASSIGN_OR_RETURN(const Listener listener,
                   Listen(options.host, options.port, service,
                          ListenOptions{.tls = options.tls.get(), .pings = true}));
  grpc::HealthCheckServiceInterface& health = *listener.server->GetHealthCheckService();
  const std::shared_ptr<void> probes = admin.Attach(
      {.ready = [&] { return service.accepting(); },
       .live = [&] { return !service.stalled(); },
       .metrics = [&] { return service.Metrics() + KernelMetrics(options.dropped_kernels); }});
  if (supervisor != nullptr) {
    supervisor->BeforeExit([&] {
      health.Shutdown();
      service.Close();
      std::this_thread::sleep_for(kUnhealthyFor);
    });
  }
  bool healthy = true;
  // The listener calls this several times a second, so it also keeps gRPC's health up to date.
  const auto drain_asked = [&] {
    if (service.accepting() != healthy) {
      healthy = !healthy;
      health.SetServingStatus(healthy);
    }
    return supervisor != nullptr && supervisor->group().drain_asked();
  };
  const auto begin_drain = [&] {
    health.Shutdown();
    service.Drain();
  };
  listener.AnnounceAndServe({.limit = options.drain_limit,
                             .begin = begin_drain,
                             .finished = [&] { return service.drained(); },
                             .asked = drain_asked});
  if (supervisor != nullptr) supervisor->BeforeExit(nullptr);
  return absl::OkStatus();
}

}  // namespace tandem
