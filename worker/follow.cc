#include "worker/follow.h"

#include <chrono>
#include <csignal>
#include <cstdlib>
#include <thread>

#include "proto/runtime/logging.h"
#include "proto/runtime/serving.h"

namespace tandem {

void ExitOnStopSignals() {
  for (const int number : {SIGINT, SIGTERM}) std::signal(number, [](int) { std::_Exit(0); });
}

absl::Status FollowLeader(std::string_view leader_address, RankGroup& group, AdminServer& admin,
                          absl::FunctionRef<absl::Status()> run_steps) {
  const std::shared_ptr<void> probes = admin.Attach({});
  CatchStopSignals();
  const std::jthread signal_watcher([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      const int signals = AwaitStopSignal(std::chrono::milliseconds(100));
      if (signals > 1) std::_Exit(0);
      if (signals == 1) group.AskToDrain();
    }
  });
  Announce("following " + std::string(leader_address));
  const absl::Status end = run_steps();
  return absl::IsCancelled(end) ? absl::OkStatus() : end;
}

}  // namespace tandem
