#include "kernels/cuda/progress.h"

#include <atomic>

#include "kernels/cuda/commands.h"
#include "kernels/cuda/progress_kernel.h"

namespace tandem::cuda {

ProgressCounter::ProgressCounter(Queue& queue) : queue_(queue) {
  void* host = nullptr;
  void* device = nullptr;
  if (!queue_.Check(cudaHostAlloc(&host, sizeof(uint64_t), cudaHostAllocMapped),
                    "allocating mapped memory")) {
    return;
  }
  queue_.Check(cudaHostGetDevicePointer(&device, host, 0), "mapping memory");
  on_host_ = static_cast<uint64_t*>(host);
  on_device_ = static_cast<uint64_t*>(device);
  *on_host_ = 0;
}

ProgressCounter::~ProgressCounter() {
  if (on_host_ != nullptr) queue_.Check(cudaFreeHost(on_host_), "freeing mapped memory");
}

void ProgressCounter::EnqueueRise() {
  ProgressParams params = {on_device_, ++enqueued_};
  EnqueueKernel(ProgressKernelAddress(), {.threads = 32}, &params, queue_);
}

uint64_t ProgressCounter::count() const {
  return on_host_ != nullptr ? std::atomic_ref(*on_host_).load(std::memory_order_relaxed) : 0;
}

}  // namespace tandem::cuda
