#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/draft/draft_block.h"
#include "engine/memory_plan.h"
#include "engine/step.h"
#include "kernels/backend.h"
#include "kernels/ops/adapters.h"

namespace tandem {

class Communicator;
struct LoadedModel;
struct LoraAdapter;
struct Pass;

struct StepOutputs {
  Tensor logits;  // [logit_rows, vocab_size] in the backend's memory, valid until the next pass.
  // Likewise, with StackedStep::shows_experts: the experts that each row chose in each routed
  // layer, as whole numbers. It is [rows, ExpertLayout::columns()].
  Tensor experts;
};

// One rank's weights and device memory. It runs its stage of each Step, and knows nothing of
// sequences. One thread at a time.
class Runner {
 public:
  static absl::StatusOr<std::unique_ptr<Runner>> Create(std::shared_ptr<Backend> backend,
                                                        std::shared_ptr<Communicator> ranks,
                                                        std::shared_ptr<const LoadedModel> model,
                                                        const MemoryPlan& plan);

  Backend& backend() { return *backend_; }
  const std::shared_ptr<Backend>& shared_backend() const { return backend_; }
  const std::shared_ptr<Communicator>& ranks() const { return ranks_; }
  const LoadedModel& model() const { return *model_; }
  const MemoryPlan& plan() const { return plan_; }
  // These two are thread-safe.
  uint64_t progress() const { return progress_ + backend_->progress(); }
  void CountProgress() { ++progress_; }

  absl::Status AddAdapter(AdapterId id, const LoraAdapter& adapter);
  void RemoveAdapter(AdapterId id) { adapters_.erase(id); }
  // Fails unless it has that adapter, or `id` is kNoAdapter.
  absl::Status CheckAdapter(AdapterId id) const;

  // For replacing the weights. ReleaseMemory frees all but them and the adapters, and so forgets
  // the cache. The next model must have the sizes of the last.
  void ReleaseMemory();
  void UseModel(std::shared_ptr<const LoadedModel> model) { model_ = std::move(model); }
  absl::Status TakeMemory();

  // Queues a step of the model, which includes waiting for the stage before and handing on to the
  // next. Only the last stage has outputs.
  absl::StatusOr<StepOutputs> Submit(const Step& step);
  // Runs a step of the drafter. `jobs` are as EngineDrafter::Propose takes them.
  absl::StatusOr<std::vector<DraftBlock>> Draft(const Step& step, std::span<const RowJob> jobs);
  // Queues at most max_logit_rows draws, and keeps their winners on the device for the next step.
  PendingRows StartLogits(std::span<const Tensor> rows, std::span<const RowJob> jobs);

 private:
  Runner() = default;

  // Does the step's replays and copies.
  void PrepareSlots(const Step& step);
  void CopySlots(std::span<const SlotCopy> copies);
  // Runs the stage's layers. Unless `experts` is empty, it gets each row's choices.
  absl::Status RunLayers(const Step& step, Pass pass, std::span<const int> logit_rows,
                         Tensor experts);
  // The rows that make a decode step one of the sizes that the backend keeps graphs for.
  int PaddingRows(const Step& step) const;
  // Once the backend has begun the pass: gives each range its adapter, if any has one.
  void UseAdapters(const StepRows& rows, Pass& pass);
  // A pass over `rows` and then so many rows of padding, valid until the next call.
  Pass NewPass(const StepRows& rows, int padding_rows, std::span<const TokenId> tokens);

  std::shared_ptr<Backend> backend_;
  std::shared_ptr<Communicator> ranks_;
  std::shared_ptr<const LoadedModel> model_;
  MemoryPlan plan_;
  // Rows of padding use a block and a slot that lie after those of the CacheManager.
  std::unique_ptr<Buffer> pages_;     // [blocks + 1, pages in a block, a group's page_bytes]
  std::unique_ptr<Buffer> slots_;     // [slots + 1, slot_stride]
  std::unique_ptr<Buffer> journal_;   // For each layer, [max_tentative_rows, its columns]
  std::unique_ptr<Buffer> scratch_;   // [max_rows, scratch_columns]
  std::unique_ptr<Buffer> logits_;    // [max_logit_rows, vocab_size], in the last stage
  std::unique_ptr<Buffer> experts_;   // [max_rows, ExpertLayout::columns()]
  std::unique_ptr<Buffer> incoming_;  // [max_rows, incoming_columns]
  std::unique_ptr<Buffer> outgoing_;  // [max_rows, outgoing_columns]
  std::unique_ptr<Buffer> winners_;   // [max_logit_rows] of TokenId
  std::map<AdapterId, std::unique_ptr<AdapterWeights>> adapters_;
  std::vector<int32_t> padding_pages_;
  std::atomic<uint64_t> progress_ = 0;         // Layers queued, and tensors read.
  std::vector<std::vector<RowRange>> ranges_;  // Of the current pass, for each cache group.
};

}  // namespace tandem
