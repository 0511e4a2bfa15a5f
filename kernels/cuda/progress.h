#pragma once

#include <cstdint>

#include "kernels/cuda/queue.h"

namespace tandem::cuda {

// A count that the device raises as it works. It lies in the host's memory, so any thread can tell
// a long pass from a stuck one without a call to CUDA.
class ProgressCounter {
 public:
  explicit ProgressCounter(Queue& queue);
  ProgressCounter(const ProgressCounter&) = delete;
  ProgressCounter& operator=(const ProgressCounter&) = delete;
  ~ProgressCounter();

  // The count rises once the device has done all the work so far. Not for use in a graph.
  void EnqueueRise();
  // Thread-safe.
  uint64_t count() const;

 private:
  Queue& queue_;
  uint64_t* on_host_ = nullptr;
  uint64_t* on_device_ = nullptr;  // The same memory.
  uint64_t enqueued_ = 0;
};

}  // namespace tandem::cuda
