#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <vector>

#include "kernels/cuda/queue.h"

namespace tandem::cuda {

// Carries host data to the device through pinned memory, many small pieces in one copy.
//
// The same sequence of sizes gets the same device addresses, which lets graphs replay. The
// pinned memory is several sides, so that the host fills one while the others are on their way.
class Staging {
 public:
  explicit Staging(Queue& queue);
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  ~Staging();

  // Where `bytes` will lie on the device after Send. It sets at least `room` bytes aside, and
  // allocates only when more is staged at once than ever before. Null after a failure.
  const std::byte* Put(std::span<const std::byte> bytes, size_t room);
  void Send();
  // Once all that reads the data is enqueued, lets later data take its place.
  void Recycle();

 private:
  // Enough for the draws and the pass of one step, and those of the next.
  static constexpr int kSides = 4;

  struct Chunk {
    std::byte* device = nullptr;  // [size]
    std::byte* pinned = nullptr;  // [kSides, size]
    size_t size = 0;
    size_t used = 0;
    size_t sent = 0;
  };

  void AddChunk(size_t size);

  Queue& queue_;
  std::vector<Chunk> chunks_;
  std::array<cudaEvent_t, kSides> side_sent_ = {};
  int side_ = 0;
  bool filling_ = false;  // Whether this side is known to be free, and holds new data.
};

}  // namespace tandem::cuda
