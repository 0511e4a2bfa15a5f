#include "kernels/cuda/graph_cache.h"

#include <algorithm>

#include "absl/log/log.h"
#include "kernels/cuda/commands.h"

namespace tandem::cuda {
namespace {

constexpr size_t kMaxEntries = 256;

}  // namespace

bool GraphCache::Replay(const std::string& commands) {
  const auto [found, is_new] = entries_.try_emplace(commands);
  Entry& entry = found->second;
  entry.last_run = ++runs_;
  if (entries_.size() > kMaxEntries) {
    const auto oldest =
        std::ranges::min_element(entries_, {}, [](const auto& at) { return at.second.last_run; });
    Destroy(oldest->second);
    entries_.erase(oldest);
  }
  if (is_new) return false;
  if (entry.graph == nullptr) entry.graph = Capture(commands);
  if (queue_.ok()) queue_.Check(cudaGraphLaunch(entry.graph, queue_.stream()), "launching a graph");
  return true;
}

cudaGraphExec_t GraphCache::Capture(const std::string& commands) {
  if (!queue_.Check(cudaStreamBeginCapture(queue_.stream(), cudaStreamCaptureModeThreadLocal),
                    "starting a graph")) {
    return nullptr;
  }
  Enqueue(commands, queue_, /*progress=*/nullptr);
  cudaGraph_t recorded = nullptr;
  cudaGraphExec_t graph = nullptr;
  if (queue_.Check(cudaStreamEndCapture(queue_.stream(), &recorded), "capturing a graph")) {
    queue_.Check(cudaGraphInstantiate(&graph, recorded, 0), "instantiating a graph");
    queue_.Check(cudaGraphDestroy(recorded), "destroying a graph");
  }
  LOG_FIRST_N(INFO, 1) << "steps that repeat are now replayed as CUDA graphs";
  return graph;
}

void GraphCache::Destroy(const Entry& entry) {
  if (entry.graph != nullptr) queue_.Check(cudaGraphExecDestroy(entry.graph), "destroying a graph");
}

void GraphCache::Clear() {
  for (const auto& [commands, entry] : entries_) Destroy(entry);
  entries_.clear();
}

}  // namespace tandem::cuda
