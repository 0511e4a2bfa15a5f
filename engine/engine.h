#pragma once

#include <deque>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "engine/cache/cache_manager.h"
#include "engine/memory_plan.h"
#include "engine/runner.h"
#include "engine/stacked_step.h"

namespace tandem {

struct LoadOptions;

struct DraftRequest {
  SequenceState* state = nullptr;  // Room for info().draft_block more positions must be reserved.
  TokenId anchor = 0;              // The token that follows the state's last position.
  // How the token after the anchor will be drawn. Drafts are drawn alike, with the same noise.
  RowJob job;
};

// Carries the leader's steps, and its changes of weights, to the other ranks of its group.
class StepRelay {
 public:
  virtual ~StepRelay() = default;

  // Send never waits, since an earlier pipeline stage may read on only once the leader has taken
  // its last pass. Each is followed, in order, by a Flush, which waits until that step has left.
  virtual absl::Status Send(const Step& step) = 0;
  virtual absl::Status Flush() = 0;
  // These make the others call the same method of their Engines, and do not wait for them.
  virtual absl::Status LoadAdapter(const LoraAdapter& adapter) = 0;
  virtual absl::Status UnloadAdapter(AdapterId id) = 0;
  virtual absl::Status ReplaceWeights(const std::filesystem::path& folder) = 0;
  // For a step that was sent and then failed here, which leaves the ranks out of step. Ends the
  // group, and returns the first reason that any rank had.
  virtual absl::Status Abandon(const absl::Status& why) = 0;
  // A count that moves, a little late, while any of the others works. Thread-safe.
  virtual uint64_t progress() const = 0;
};

// A loaded model of any architecture: a CacheManager that turns each call into a Step, and a Runner
// that queues the Step on the device. The logits of a position depend on its adapter and the tokens
// up to it alone, bit for bit, however they were grouped into passes. One thread at a time.
class Engine {
 public:
  // `model` lives in `backend`. Every rank of a group must call this at the same point.
  static absl::StatusOr<std::unique_ptr<Engine>> Create(std::shared_ptr<Backend> backend,
                                                        std::shared_ptr<Communicator> ranks,
                                                        std::shared_ptr<const LoadedModel> model,
                                                        const EngineLimits& limits);

  const EngineInfo& info() const { return cache_.info(); }
  int vocab_size() const { return info().vocab_size; }
  CacheManager& cache() { return cache_; }
  Runner& runner() { return *runner_; }
  Backend& backend() { return runner_->backend(); }
  // A count that moves with every layer of a pass, or more often. Thread-safe.
  uint64_t progress() const { return runner_->progress() + (relay_ ? relay_->progress() : 0); }

  // Makes this the leader of a group: every later step also goes to `relay`.
  void Lead(std::unique_ptr<StepRelay> relay) { relay_ = std::move(relay); }

  // Fails with kResourceExhausted while info().max_sequences states are alive.
  absl::StatusOr<std::unique_ptr<SequenceState>> NewState(AdapterId adapter = kNoAdapter) {
    return cache_.NewState(adapter);
  }

  // Queues all groups of the step as one pass, which reads each weight once, and does not wait for
  // it. It reserves what is not reserved yet. An invalid step advances no sequence.
  absl::StatusOr<StepOutputs> Forward(const StackedStep& step);
  // Forward in two halves, for a pipeline. Start advances the sequences and sets the earlier stages
  // to work. Finish queues this rank's part of the oldest pass in flight, which may have to wait
  // for them. If it fails, the cache holds garbage for that pass's rows. Forward, Draft,
  // LoadAdapter and ReplaceWeights need no pass to be in flight, and an adapter must outlast its
  // passes.
  absl::Status Start(const StackedStep& step);
  absl::StatusOr<StepOutputs> Finish();
  // Queues Backend::StartLogits. Later passes can take WinnerOf(i) as the token of job i, unless
  // there are several stages.
  PendingRows StartLogits(std::span<const Tensor> rows, std::span<const RowJob> jobs);

  // Guesses how the sequences go on, from the hidden states that their passes left with the
  // drafter. It advances no sequence, and ends the life of the last pass's outputs.
  absl::StatusOr<std::vector<DraftBlock>> Draft(std::span<const DraftRequest> requests);

  // Runs one row and waits for its logits, for tests and embedders. `position` must be the state's
  // length.
  absl::StatusOr<std::vector<float>> ForwardToken(TokenId token, int position,
                                                  SequenceState& state);

  // Copies the adapter to the device of every rank. If any refuses it, nothing changes.
  absl::StatusOr<AdapterId> LoadAdapter(const LoraAdapter& adapter);
  // Frees it. From now on a step with one of its sequences is invalid.
  absl::Status UnloadAdapter(AdapterId id);

  // Gives ModelIdentity::weights of the files that have just been loaded, or a reason to refuse
  // them.
  using WeightsHash = absl::FunctionRef<absl::StatusOr<std::string>()>;

  // LoadEngine calls this. Later weights are loaded with the same options and the same config.
  void AllowReplacing(const LoadOptions& options);
  // Refuses what ReplaceWeights would for the files' headers alone. Thread-safe.
  absl::Status CheckWeights(const std::filesystem::path& folder) const {
    return MeasureWeights(folder).status();
  }
  // Has every rank load the tensors of `folder` beside its old ones, and use them if all succeed
  // with one hash. Returns the new numeric class. Adapters stay. The cache must be unused, since it
  // lends its memory meanwhile.
  absl::StatusOr<std::string> ReplaceWeights(const std::filesystem::path& folder,
                                             WeightsHash weights_hash);

 private:
  struct Origin;

  Engine(const MemoryPlan& plan, std::unique_ptr<Runner> runner);

  absl::Status Relay(const Step& step) { return relay_ ? relay_->Send(step) : absl::OkStatus(); }
  absl::Status FlushRelay() { return relay_ ? relay_->Flush() : absl::OkStatus(); }
  absl::Status CheckNoneInFlight() const;
  absl::Status Abandon(const absl::Status& why) { return relay_ ? relay_->Abandon(why) : why; }

  // The bytes that this rank would hold of them.
  absl::StatusOr<size_t> MeasureWeights(const std::filesystem::path& folder) const;
  absl::StatusOr<LoadedModel> ReadWeights(const std::filesystem::path& folder);
  absl::Status AgreeOnHash(const std::filesystem::path& folder, WeightsHash weights_hash);
  absl::StatusOr<std::string> TryWeights(const std::filesystem::path& folder,
                                         WeightsHash weights_hash);

  std::unique_ptr<Runner> runner_;
  CacheManager cache_;
  std::deque<Step> in_flight_;        // Oldest first.
  std::unique_ptr<StepRelay> relay_;  // Null unless it leads other ranks.
  int draws_ = 0;                     // The jobs of the last StartLogits.
  AdapterId last_adapter_ = kNoAdapter;
  std::shared_ptr<const Origin> origin_;  // Null until AllowReplacing.
};

}  // namespace tandem
