#pragma once

#include <memory>
#include <string>

#include "absl/functional/function_ref.h"
#include "engine/step.h"
#include "worker/scheduler/inbox.h"

namespace tandem {

// The adapter stays in the engine until the last copy is gone.
using SharedAdapter = std::shared_ptr<const AdapterId>;

// The weights and adapters that a scheduler's engine holds. It changes them only when the scheduler
// calls it, which is always on the scheduler's thread.
class ServedVersions {
 public:
  virtual ~ServedVersions() = default;

  virtual const std::string& weights_hash() const = 0;
  // Null if it is not loaded.
  virtual SharedAdapter FindAdapter(const std::string& hash) const = 0;
  // No pass may run.
  virtual bool paused() const = 0;

  virtual void OnWanted(SessionId session, const v1::Wanted& wanted) = 0;
  virtual void OnSessionEnded(SessionId session) = 0;

  // Between steps: loads the adapters that have been read, and tells the routers what has changed.
  // It calls `finish_passes` before it loads one.
  virtual void Poll(absl::FunctionRef<void()> finish_passes) = 0;
  // Whether other weights are wanted, and no router needs the present ones any more.
  virtual bool MayReplaceWeights() const = 0;
  // There must be no sequence and no cached block. It takes about as long as a start.
  virtual void ReplaceWeights() = 0;
};

}  // namespace tandem
