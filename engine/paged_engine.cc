#include "engine/paged_engine.h"

#include <algorithm>
#include <atomic>
#include <numeric>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "engine/cache/paged_state.h"
#include "engine/draft/dspark.h"

namespace tandem {
namespace {

template <class... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

void NoTap(int /*layer*/, Tensor /*output*/) {}

class PagedEngine : public Engine {
 public:
  PagedEngine(EngineInfo info, std::shared_ptr<Backend> backend,
              std::shared_ptr<Communicator> ranks, std::shared_ptr<const Model> model)
      : info_(std::move(info)),
        backend_(std::move(backend)),
        ranks_(std::move(ranks)),
        model_(std::move(model)),
        pool_(info_.cache_tokens / info_.block_tokens),
        all_rows_(info_.max_rows) {
    std::iota(all_rows_.begin(), all_rows_.end(), 0);
  }

  absl::Status AllocateBuffers(const MemoryPlan& plan) {
    const ModelSizes& sizes = model_->sizes();
    ASSIGN_OR_RETURN(scratch_, AllocateRows(info_.max_rows, sizes.scratch_columns));
    ASSIGN_OR_RETURN(logits_, AllocateRows(info_.max_logit_rows, sizes.vocab_size));
    ASSIGN_OR_RETURN(cache_, backend_->Allocate(std::max<size_t>(plan.cache_bytes, 1)));
    if (plan.slots() > 0) {
      ASSIGN_OR_RETURN(fixed_, FixedStore::Create(*backend_, plan, sizes.record_columns));
    }
    return absl::OkStatus();
  }

  const EngineInfo& info() const override { return info_; }
  Backend& backend() override { return *backend_; }
  int free_tokens() const override { return pool_.free_blocks() * info_.block_tokens; }
  uint64_t progress() const override { return layers_run_ + backend_->progress(); }

  absl::StatusOr<std::unique_ptr<SequenceState>> NewState() override {
    auto state = std::make_unique<PagedState>(pool_, info_.block_tokens, fixed_.get());
    if (fixed_ != nullptr) {
      RETURN_IF_ERROR(fixed_->Join(*state));
    }
    return state;
  }

  bool Reserve(SequenceState& state, int length) override {
    return static_cast<PagedState&>(state).Reserve(length);
  }

  absl::StatusOr<StepOutputs> Forward(const StackedStep& step) override {
    RETURN_IF_ERROR(Flatten(step));
    RETURN_IF_ERROR(CheckRows(step));
    RETURN_IF_ERROR(PlaceRows());
    ASSIGN_OR_RETURN(StepOutputs outputs, PrepareOutputs(step));
    Journal journal;
    if (fixed_ != nullptr) {
      CatchUp();
      ASSIGN_OR_RETURN(journal, fixed_->BeginPass(extensions_, ranges_));
    }

    const int rows = tokens_.size();
    const auto tap = [&](int layer, Tensor output) {
      ++layers_run_;
      for (size_t i = 0; i < step.tap_layers.size(); ++i) {
        if (step.tap_layers[i] != layer) continue;
        backend_->GatherRows(output, std::span(all_rows_).first(rows), outputs.taps[i]);
      }
    };
    backend_->BeginPass(ranges_);
    const absl::Status status =
        model_->Forward(NewPass(tokens_, ranges_, journal, tap), step.logit_rows, outputs.logits);
    backend_->EndPass();
    RETURN_IF_ERROR(status);
    for (const auto [state, added, tentative, waypoint] : extensions_) {
      state->Advance(added - tentative, tentative);
    }
    if (fixed_ != nullptr) fixed_->EndPass(extensions_, ranges_);
    return outputs;
  }

  absl::Status Commit(SequenceState& state, int rows) override {
    auto& paged = static_cast<PagedState&>(state);
    if (rows < 0 || rows > paged.tentative_rows()) {
      return Invalid("cannot keep ", rows, " of ", paged.tentative_rows(), " tentative rows");
    }
    paged.Advance(rows, 0);
    return absl::OkStatus();
  }

  // A block's rows use the pages beyond its sequence's length, which the next pass writes over.
  absl::StatusOr<std::vector<DraftBlock>> Draft(std::span<const DraftRequest> requests) override {
    const Dspark* drafter = model_->drafter();
    if (drafter == nullptr) return Engine::Draft(requests);
    if (requests.size() > info_.max_drafts()) {
      return Invalid("cannot draft for ", requests.size(), " sequences; at most ",
                     info_.max_drafts(), " fit");
    }
    StackedStep blocks;
    for (const DraftRequest& request : requests) {
      blocks.groups.push_back({RowState::kShared, {request.state}, drafter->Block(request.anchor)});
    }
    RETURN_IF_ERROR(Flatten(blocks));
    RETURN_IF_ERROR(CheckRows(blocks));
    RETURN_IF_ERROR(PlaceRows());
    if (fixed_ != nullptr) CatchUp();
    for (size_t i = 0; i < ranges_.size(); ++i)
      ranges_[i].slot = extensions_[i].state->fixed().slot;

    Pass pass = NewPass(tokens_, ranges_, Journal(), NoTap);
    const Tensor logits = logits_->View(info_.max_logit_rows, info_.vocab_size);
    backend_->BeginPass(ranges_);
    const absl::StatusOr<Dspark::Blocks> outputs = drafter->RunBlocks(pass, logits);
    backend_->EndPass();
    RETURN_IF_ERROR(outputs.status());
    if (requests[0].job.settings == nullptr) return std::vector<DraftBlock>(requests.size());
    return drafter->Choose(pass, *outputs, requests);
  }

  std::unique_ptr<StateBlock> Snapshot(const SequenceState& state, int index) override {
    CHECK_LE((index + 1) * info_.block_tokens, state.length());
    return static_cast<const PagedState&>(state).Share(index);
  }

  absl::Status Restore(SequenceState& state, std::span<const StateBlock* const> blocks) override {
    auto& paged = static_cast<PagedState&>(state);
    if (!paged.pages().empty()) return Invalid("only a new state can be restored");
    if (blocks.empty()) return absl::OkStatus();
    if (!blocks.back()->resumable()) return Invalid("the last block is not resumable");
    for (const StateBlock* block : blocks) paged.Append(static_cast<const PageBlock&>(*block));
    if (fixed_ != nullptr) {
      fixed_->Restore(paged, static_cast<const PageBlock&>(*blocks.back()).saved());
    }
    return absl::OkStatus();
  }

 private:
  absl::StatusOr<std::unique_ptr<Buffer>> AllocateRows(int rows, int columns) {
    return backend_->Allocate(sizeof(float) * rows * columns);
  }

  Pass NewPass(std::span<const TokenId> tokens, std::span<const RowRange> ranges,
               const Journal& journal, absl::FunctionRef<void(int, Tensor)> tap) const {
    const ModelSizes& sizes = model_->sizes();
    const int rows = ranges.back().first_row + ranges.back().rows;
    return {.backend = *backend_,
            .ranks = *ranks_,
            .tokens = tokens,
            .ranges = ranges,
            .cache = {cache_->data(), sizes.page_bytes},
            .scratch = scratch_->View(rows, sizes.scratch_columns),
            .tap = tap,
            .slots = fixed_ != nullptr ? fixed_->slots() : SlotView(),
            .journal = journal};
  }

  void CatchUp() {
    fixed_->CatchUp([&](std::span<const RowRange> ranges, const Journal& journal) {
      backend_->BeginPass(ranges);
      model_->Replay(NewPass({}, ranges, journal, NoTap));
      backend_->EndPass();
    });
  }

  absl::Status Flatten(const StackedStep& step) {
    tokens_.clear();
    extensions_.clear();
    for (const RowGroup& group : step.groups) {
      const int rows = group.tokens.size();
      const bool shared = group.row_state == RowState::kShared;
      if (rows == 0 || group.states.size() != (shared ? 1 : rows)) {
        return Invalid("a group has ", rows, " rows and ", group.states.size(), " states");
      }
      if (group.tentative_rows < 0 || group.tentative_rows > (shared ? rows : 0)) {
        return Invalid("a group cannot have ", group.tentative_rows, " tentative rows");
      }
      tokens_.insert(tokens_.end(), group.tokens.begin(), group.tokens.end());
      for (SequenceState* state : group.states) {
        extensions_.push_back({static_cast<PagedState*>(state), shared ? rows : 1,
                               group.tentative_rows, group.waypoint});
      }
    }
    return absl::OkStatus();
  }

  absl::Status CheckRows(const StackedStep& step) const {
    const int rows = tokens_.size();
    if (rows == 0 || rows > info_.max_rows) {
      return Invalid("the step has ", rows, " rows; a pass takes 1 to ", info_.max_rows);
    }
    if (step.logit_rows.size() > std::min(rows, info_.max_logit_rows)) {
      return Invalid("the step asks for ", step.logit_rows.size(), " rows of logits; at most ",
                     std::min(rows, info_.max_logit_rows), " fit");
    }
    const auto check = [](std::span<const int> values, int end, const char* what) {
      const auto bad = std::ranges::find_if(values, [&](int v) { return v < 0 || v >= end; });
      return bad == values.end() ? absl::OkStatus()
                                 : Invalid(what, " ", *bad, " is outside [0, ", end, ")");
    };
    RETURN_IF_ERROR(check(tokens_, info_.vocab_size, "token"));
    RETURN_IF_ERROR(check(step.logit_rows, rows, "logit row"));
    RETURN_IF_ERROR(check(step.tap_layers, model_->sizes().layers, "tap layer"));

    std::vector<const PagedState*> states(extensions_.size());
    std::ranges::transform(extensions_, states.begin(), &Extension::state);
    std::ranges::sort(states);
    if (std::ranges::adjacent_find(states) != states.end()) {
      return Invalid("a sequence appears twice in the step");
    }
    return absl::OkStatus();
  }

  absl::Status PlaceRows() {
    ranges_.clear();
    int first_row = 0;
    for (const auto [state, rows, tentative, waypoint] : extensions_) {
      const int end = state->length() + rows;
      if (state->tentative_rows() > 0) return Invalid("a sequence's last pass awaits Commit");
      if (end > info_.context_length) {
        return Invalid("a sequence would have ", end, " tokens; the context is ",
                       info_.context_length);
      }
      if (!state->Reserve(end)) return absl::ResourceExhaustedError("the cache is full");
      ranges_.push_back({first_row, rows, state->length(), state->pages()});
      first_row += rows;
    }
    return absl::OkStatus();
  }

  absl::StatusOr<StepOutputs> PrepareOutputs(const StackedStep& step) {
    const int width = model_->sizes().width;
    StepOutputs outputs = {.logits = logits_->View(step.logit_rows.size(), info_.vocab_size)};
    for (size_t i = 0; i < step.tap_layers.size(); ++i) {
      if (i == taps_.size()) {
        ASSIGN_OR_RETURN(std::unique_ptr<Buffer> buffer, AllocateRows(info_.max_rows, width));
        taps_.push_back(std::move(buffer));
      }
      outputs.taps.push_back(taps_[i]->View(tokens_.size(), width));
    }
    return outputs;
  }

  const EngineInfo info_;
  std::shared_ptr<Backend> backend_;
  std::shared_ptr<Communicator> ranks_;
  std::shared_ptr<const Model> model_;
  PagePool pool_;
  std::unique_ptr<Buffer> cache_;      // [pages, page_bytes]
  std::unique_ptr<FixedStore> fixed_;  // Null for a model without fixed state.
  std::unique_ptr<Buffer> scratch_;
  std::unique_ptr<Buffer> logits_;
  std::vector<std::unique_ptr<Buffer>> taps_;
  std::vector<int> all_rows_;  // 0, 1, 2, ...
  std::atomic<uint64_t> layers_run_ = 0;

  // The current pass.
  std::vector<TokenId> tokens_;
  std::vector<Extension> extensions_;
  std::vector<RowRange> ranges_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Engine>> NewPagedEngine(std::string architecture,
                                                       std::shared_ptr<Backend> backend,
                                                       std::shared_ptr<Communicator> ranks,
                                                       std::shared_ptr<const Model> model,
                                                       const EngineLimits& limits) {
  // Ranks take the same pages for the same rows, so the one with the least memory decides.
  ASSIGN_OR_RETURN(const std::vector<uint64_t> free_bytes, ranks->Exchange(backend->FreeMemory()));
  ASSIGN_OR_RETURN(MemoryPlan plan,
                   MemoryPlan::Make(model->sizes(), limits, std::ranges::min(free_bytes)));
  plan.info.architecture = std::move(architecture);
  auto engine = std::make_unique<PagedEngine>(plan.info, std::move(backend), std::move(ranks),
                                              std::move(model));
  RETURN_IF_ERROR(engine->AllocateBuffers(plan));
  return engine;
}

}  // namespace tandem
