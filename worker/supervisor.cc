#include "worker/supervisor.h"

#include <cstdlib>
#include <utility>

#include "proto/runtime/serving.h"

namespace tandem {

Supervisor::Supervisor(RankGroup& group) : group_(group), thread_([this] { ExitOnFailure(); }) {}

Supervisor::~Supervisor() { group_.Stop(); }

void Supervisor::BeforeExit(std::function<void()> action) {
  const MutexLock lock(mutex_);
  before_exit_ = std::move(action);
}

void Supervisor::ExitOnFailure() {
  const absl::Status end = group_.AwaitEnd();
  if (absl::IsCancelled(end)) return;
  const int code = ExitCode(end);  // This prints the cause.
  const MutexLock lock(mutex_);
  if (before_exit_) before_exit_();
  std::_Exit(code);
}

}  // namespace tandem
