#pragma once

#include <cstdint>
#include <string>
#include <unordered_map>

#include "kernels/cuda/queue.h"

namespace tandem::cuda {

// Replays a list of commands as one CUDA graph from the second time that it comes. The list itself
// is the key, down to each parameter, so a graph can never be stale.
class GraphCache {
 public:
  explicit GraphCache(Queue& queue) : queue_(queue) {}
  GraphCache(const GraphCache&) = delete;
  GraphCache& operator=(const GraphCache&) = delete;
  ~GraphCache() { Clear(); }

  // Does nothing, and returns false, the first time. The caller then enqueues the commands itself,
  // which also loads each kernel, as a capture may not.
  [[nodiscard]] bool Replay(const std::string& commands);
  void Clear();

 private:
  struct Entry {
    cudaGraphExec_t graph = nullptr;
    uint64_t last_run = 0;
  };

  cudaGraphExec_t Capture(const std::string& commands);
  void Destroy(const Entry& entry);

  Queue& queue_;
  std::unordered_map<std::string, Entry> entries_;
  uint64_t runs_ = 0;
};

}  // namespace tandem::cuda
