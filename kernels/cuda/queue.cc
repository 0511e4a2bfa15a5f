#include "kernels/cuda/queue.h"

#include "absl/log/log.h"
#include "absl/strings/str_cat.h"

namespace tandem::cuda {

Queue::Queue(int device) : device_(device) {
  UseDevice();
  if (ok()) Check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "creating a stream");
}

Queue::~Queue() {
  if (stream_ != nullptr) Check(cudaStreamDestroy(stream_), "destroying a stream");
}

void Queue::Fail(std::string_view message) {
  if (!ok()) return;
  failure_ = absl::InternalError(absl::StrCat("GPU ", device_, ": ", message));
  failed_ = true;
  LOG(ERROR) << failure_.message();
}

bool Queue::Check(cudaError_t result, std::string_view action) {
  if (result != cudaSuccess) Fail(absl::StrCat(action, " failed: ", cudaGetErrorString(result)));
  return result == cudaSuccess;
}

void Queue::Wait(cudaEvent_t event) {
  waiting_ = true;
  Check(event != nullptr ? cudaEventSynchronize(event) : cudaStreamSynchronize(stream_),
        "waiting for the device");
  waiting_ = false;
  ++waits_;
}

}  // namespace tandem::cuda
