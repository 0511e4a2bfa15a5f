#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <chrono>
#include <string>
#include <string_view>

namespace tandem::cuda {

// A CUDA stream and its first failure, after which no result of the device is trusted.
class Queue {
 public:
  explicit Queue(int device);
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;
  ~Queue();

  cudaStream_t stream() const { return stream_; }
  // CUDA keeps a current device for each thread, and a backend may move between threads.
  void UseDevice() { Check(cudaSetDevice(device_), "selecting the GPU"); }

  bool ok() const { return failure_.empty(); }
  const std::string& failure() const { return failure_; }
  void Fail(std::string_view message);
  // Returns whether the call succeeded.
  bool Check(cudaError_t result, std::string_view action);

  // Waits for an event, or without one for all the work so far.
  void Wait(cudaEvent_t event = nullptr);
  // How long the host has been inside Wait; 0 if it is not. Thread-safe.
  std::chrono::steady_clock::duration time_waiting() const;

 private:
  using Clock = std::chrono::steady_clock;

  const int device_;
  cudaStream_t stream_ = nullptr;
  std::string failure_;
  std::atomic<Clock::time_point> waiting_since_ = Clock::time_point::max();
};

}  // namespace tandem::cuda
