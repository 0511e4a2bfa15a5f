#include "kernels/cuda/stream.h"

#include <algorithm>
#include <cstring>
#include <unordered_map>

#include "kernels/cuda/graph_cache.h"
#include "kernels/cuda/progress.h"
#include "kernels/cuda/queue.h"
#include "kernels/cuda/staging.h"

namespace tandem::cuda {
namespace {

// A kernel must ask for more shared memory than this.
constexpr int kUsualSharedBytes = 48 << 10;

}  // namespace

static_assert(std::has_unique_object_representations_v<Command>);

struct Stream::Parts {
  explicit Parts(int device) : queue(device) {}

  Queue queue;
  Staging staging{queue};
  GraphCache graphs{queue};
  ProgressCounter progress{queue};
  void* pinned_results = nullptr;   // [2, kPieceBytes]: for Read, and for StartRead.
  cudaEvent_t read_done = nullptr;  // Follows the last StartRead.
  std::unordered_map<const void*, int> shared_bytes_allowed;
};

Stream::Stream(int device) : parts_(std::make_unique<Parts>(device)) {
  parts_->queue.Check(cudaMallocHost(&parts_->pinned_results, 2 * kPieceBytes),
                      "allocating pinned memory");
  parts_->queue.Check(cudaEventCreateWithFlags(&parts_->read_done, cudaEventDisableTiming),
                      "creating an event");
}

Stream::~Stream() {
  ForgetGraphs();
  parts_->queue.Check(cudaFreeHost(parts_->pinned_results), "freeing pinned memory");
  if (parts_->read_done != nullptr) {
    parts_->queue.Check(cudaEventDestroy(parts_->read_done), "destroying an event");
  }
}

int Stream::device() const { return parts_->queue.device(); }

absl::Status Stream::status() const { return parts_->queue.status(); }

void Stream::Fail(std::string_view message) { parts_->queue.Fail(message); }

std::byte* Stream::Allocate(size_t bytes) {
  Queue& queue = parts_->queue;
  queue.UseDevice();
  void* memory = nullptr;
  const cudaError_t result = cudaMalloc(&memory, std::max<size_t>(bytes, 1));
  if (result == cudaErrorMemoryAllocation) {
    cudaGetLastError();  // Clears it, lest a library mistake it for its own.
    return nullptr;
  }
  if (queue.Check(result, "allocating memory")) {
    queue.Check(cudaMemsetAsync(memory, 0, bytes, queue.stream()), "clearing memory");
  }
  return static_cast<std::byte*>(memory);
}

void Stream::Free(std::byte* memory) {
  Synchronize().IgnoreError();
  parts_->queue.Check(cudaFree(memory), "freeing memory");
}

const std::byte* Stream::StageBytes(std::span<const std::byte> bytes, size_t room) {
  return parts_->staging.Put(bytes, room);
}

void Stream::Append(const Command& command, const void* params) {
  const LaunchShape& shape = command.shape;
  if (shape.x == 0 || shape.y == 0 || shape.z == 0) return;
  if (shape.shared_bytes > kUsualSharedBytes &&
      shape.shared_bytes > parts_->shared_bytes_allowed[command.kernel]) {
    parts_->shared_bytes_allowed[command.kernel] = shape.shared_bytes;
    parts_->queue.UseDevice();
    parts_->queue.Check(
        cudaFuncSetAttribute(command.kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             shape.shared_bytes),
        "asking for " + std::to_string(shape.shared_bytes) + " bytes of shared memory");
  }
  last_ = command;
  ends_in_kernel_ = true;
  commands_.append(reinterpret_cast<const char*>(&command), sizeof(command));
  commands_.append(static_cast<const char*>(params), command.params_bytes);
}

void Stream::BeginPass(bool repeat) {
  EndPass();
  in_pass_ = true;
  whole_repeating_pass_ = repeat && uses_graphs_;
}

void Stream::EndPass() {
  in_pass_ = false;
  Submit(whole_repeating_pass_);
}

void Stream::Flush() {
  if (!in_pass_) Submit(/*as_graph=*/false);
}

void Stream::Submit(bool as_graph) {
  parts_->queue.UseDevice();
  parts_->staging.Send();
  const bool replayed =
      as_graph && !commands_.empty() && parts_->queue.ok() && parts_->graphs.Replay(commands_);
  if (!replayed) Enqueue(commands_, parts_->queue, &parts_->progress);
  if (!in_pass_) parts_->staging.Recycle();
  commands_.clear();
  last_ = {};
  ends_in_kernel_ = false;
  whole_repeating_pass_ = false;
}

absl::Status Stream::Synchronize() {
  Submit(/*as_graph=*/false);
  parts_->queue.Wait();
  return status();
}

absl::Status Stream::Read(const void* from, std::span<std::byte> to) {
  Submit(/*as_graph=*/false);
  Queue& queue = parts_->queue;
  for (size_t done = 0; done < to.size() && queue.ok(); done += kPieceBytes) {
    const size_t bytes = std::min(kPieceBytes, to.size() - done);
    queue.Check(cudaMemcpyAsync(parts_->pinned_results, static_cast<const std::byte*>(from) + done,
                                bytes, cudaMemcpyDeviceToHost, queue.stream()),
                "copying from the device");
    queue.Wait();
    std::memcpy(&to[done], parts_->pinned_results, bytes);
  }
  return status();
}

void Stream::StartRead(const void* from, size_t bytes) {
  Submit(/*as_graph=*/false);
  Queue& queue = parts_->queue;
  if (!queue.ok()) return;
  std::byte* to = static_cast<std::byte*>(parts_->pinned_results) + kPieceBytes;
  queue.Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, queue.stream()),
              "copying from the device");
  queue.Check(cudaEventRecord(parts_->read_done, queue.stream()), "recording an event");
}

absl::StatusOr<const std::byte*> Stream::FinishRead() {
  Queue& queue = parts_->queue;
  if (queue.ok()) queue.Wait(parts_->read_done);
  if (!queue.ok()) return queue.status();
  return static_cast<const std::byte*>(parts_->pinned_results) + kPieceBytes;
}

bool Stream::waiting() const { return parts_->queue.waiting(); }

uint64_t Stream::progress() const { return parts_->progress.count() + parts_->queue.waits(); }

void Stream::ForgetGraphs() {
  Synchronize().IgnoreError();
  parts_->graphs.Clear();
}

}  // namespace tandem::cuda
