#include "kernels/cuda/staging.h"

#include <algorithm>

namespace tandem::cuda {
namespace {

constexpr size_t kChunkBytes = 8 << 20;
constexpr size_t kAlignment = 256;

}  // namespace

Staging::Staging(Queue& queue) : queue_(queue) {
  for (cudaEvent_t& event : side_sent_) {
    queue_.Check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
  }
  AddChunk(kChunkBytes);
}

Staging::~Staging() {
  for (const Chunk& chunk : chunks_) {
    queue_.Check(cudaFree(chunk.device), "freeing memory");
    queue_.Check(cudaFreeHost(chunk.pinned), "freeing pinned memory");
  }
  for (cudaEvent_t event : side_sent_) {
    if (event != nullptr) queue_.Check(cudaEventDestroy(event), "destroying an event");
  }
}

void Staging::AddChunk(size_t size) {
  void* device = nullptr;
  void* pinned = nullptr;
  queue_.Check(cudaMalloc(&device, size), "allocating memory for a step's inputs");
  queue_.Check(cudaMallocHost(&pinned, kSides * size), "allocating pinned memory");
  chunks_.push_back({static_cast<std::byte*>(device), static_cast<std::byte*>(pinned), size});
}

const std::byte* Staging::Put(std::span<const std::byte> bytes, size_t room) {
  if (!queue_.ok()) return nullptr;
  if (!filling_) {
    queue_.UseDevice();
    if (cudaEventQuery(side_sent_[side_]) != cudaSuccess) queue_.Wait(side_sent_[side_]);
    filling_ = true;
  }
  room = (std::max(room, bytes.size()) + kAlignment - 1) / kAlignment * kAlignment;
  const auto fits = [&](const Chunk& chunk) { return chunk.used + room <= chunk.size; };
  if (std::ranges::none_of(chunks_, fits)) AddChunk(std::max(kChunkBytes, 2 * room));
  if (!queue_.ok()) return nullptr;

  Chunk& chunk = *std::ranges::find_if(chunks_, fits);
  std::ranges::copy(bytes, chunk.pinned + side_ * chunk.size + chunk.used);
  chunk.used += room;
  return chunk.device + chunk.used - room;
}

void Staging::Send() {
  if (!filling_ || !queue_.ok()) return;
  for (Chunk& chunk : chunks_) {
    if (chunk.sent == chunk.used) continue;
    queue_.Check(
        cudaMemcpyAsync(chunk.device + chunk.sent, chunk.pinned + side_ * chunk.size + chunk.sent,
                        chunk.used - chunk.sent, cudaMemcpyHostToDevice, queue_.stream()),
        "copying to the device");
    chunk.sent = chunk.used;
  }
  queue_.Check(cudaEventRecord(side_sent_[side_], queue_.stream()), "recording an event");
}

void Staging::Recycle() {
  if (!filling_) return;
  for (Chunk& chunk : chunks_) chunk.used = chunk.sent = 0;
  side_ = (side_ + 1) % kSides;
  filling_ = false;
}

}  // namespace tandem::cuda
