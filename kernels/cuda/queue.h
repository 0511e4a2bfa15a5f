#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <cstdint>
#include <string_view>

#include "absl/status/status.h"

namespace tandem::cuda {

// A CUDA stream and its first failure, after which no result of the device is trusted.
class Queue {
 public:
  explicit Queue(int device);
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;
  ~Queue();

  cudaStream_t stream() const { return stream_; }
  int device() const { return device_; }
  // CUDA keeps a current device for each thread, and a backend may move between threads.
  void UseDevice() { Check(cudaSetDevice(device_), "selecting the GPU"); }

  // These two are thread-safe.
  bool ok() const { return !failed_; }
  absl::Status status() const { return ok() ? absl::OkStatus() : failure_; }
  void Fail(std::string_view message);
  // Returns whether the call succeeded.
  bool Check(cudaError_t result, std::string_view action);

  // Waits for an event, or without one for all the work so far.
  void Wait(cudaEvent_t event = nullptr);
  // Whether the host is inside Wait. Thread-safe.
  bool waiting() const { return waiting_; }
  // How often it has left Wait. Thread-safe.
  uint64_t waits() const { return waits_; }

 private:
  const int device_;
  cudaStream_t stream_ = nullptr;
  absl::Status failure_;  // Written once, before failed_.
  std::atomic<bool> failed_ = false;
  std::atomic<bool> waiting_ = false;
  std::atomic<uint64_t> waits_ = 0;
};

}  // namespace tandem::cuda
