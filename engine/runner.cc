#include "engine/runner.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "engine/loaded_model.h"

namespace tandem {

absl::StatusOr<std::unique_ptr<Runner>> Runner::Create(std::shared_ptr<Backend> backend,
                                                       std::shared_ptr<Communicator> ranks,
                                                       std::shared_ptr<const LoadedModel> model,
                                                       const MemoryPlan& plan) {
  const int block_pages = plan.info.block_tokens / kPageTokens;
  std::unique_ptr<Runner> runner(new Runner());
  runner->padding_pages_.resize(block_pages);
  std::iota(runner->padding_pages_.begin(), runner->padding_pages_.end(),
            plan.blocks * block_pages);
  runner->ranges_.resize(model->sizes.cache.count());
  runner->plan_ = plan;
  runner->backend_ = std::move(backend);
  runner->ranks_ = std::move(ranks);
  runner->model_ = std::move(model);
  RETURN_IF_ERROR(runner->TakeMemory());
  return runner;
}

absl::Status Runner::TakeMemory() {
  const ModelSizes& sizes = model_->sizes;
  const EngineInfo& info = plan_.info;
  const auto allocate = [&](size_t count, size_t bytes_each) {
    return backend_->Allocate(std::max<size_t>(count * bytes_each, 1));
  };
  const size_t block_bytes = padding_pages_.size() * sizes.cache.page_bytes;
  ASSIGN_OR_RETURN(scratch_, allocate(info.max_rows, sizeof(float) * sizes.scratch_columns));
  const int logit_rows = sizes.stage.is_last() ? info.max_logit_rows : 0;
  ASSIGN_OR_RETURN(logits_, allocate(logit_rows, sizeof(float) * info.vocab_size));
  ASSIGN_OR_RETURN(experts_, allocate(info.max_rows, sizeof(float) * info.experts.columns()));
  ASSIGN_OR_RETURN(incoming_, allocate(info.max_rows, sizeof(float) * sizes.incoming_columns));
  ASSIGN_OR_RETURN(outgoing_, allocate(info.max_rows, sizeof(float) * sizes.outgoing_columns));
  ASSIGN_OR_RETURN(winners_, allocate(info.max_logit_rows, sizeof(TokenId)));
  ASSIGN_OR_RETURN(journal_,
                   allocate(info.max_tentative_rows, sizeof(float) * sizes.record_columns));
  ASSIGN_OR_RETURN(pages_, allocate(plan_.blocks + 1, block_bytes));
  ASSIGN_OR_RETURN(slots_, allocate(plan_.slots() + 1, plan_.slot_stride));
  return absl::OkStatus();
}

void Runner::ReleaseMemory() {
  for (auto* buffer : {&scratch_, &logits_, &experts_, &incoming_, &outgoing_, &winners_, &journal_,
                       &pages_, &slots_}) {
    buffer->reset();
  }
}

absl::Status Runner::AddAdapter(AdapterId id, const LoraAdapter& adapter) {
  AdapterOps* ops = backend_->adapters();
  if (ops == nullptr) return absl::UnimplementedError("this backend takes no adapters");
  ASSIGN_OR_RETURN(const AdapterUpdates updates, FitAdapter(adapter, model_->adaptable));
  ASSIGN_OR_RETURN(std::unique_ptr<AdapterWeights> weights, ops->NewAdapter(updates));
  adapters_.emplace(id, std::move(weights));
  return absl::OkStatus();
}

absl::Status Runner::CheckAdapter(AdapterId id) const {
  if (id == kNoAdapter || adapters_.contains(id)) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("adapter ", id, " is not loaded"));
}

absl::StatusOr<StepOutputs> Runner::Submit(const Step& step) {
  if (slots_ == nullptr) {  // Something else took the memory while the weights were replaced.
    ReleaseMemory();
    RETURN_IF_ERROR(TakeMemory());
  }
  PrepareSlots(step);
  const int padding_rows = PaddingRows(step);
  std::vector<TokenId> tokens = step.tokens;
  std::vector<int> logit_rows = step.logit_rows;
  for (int i = 0; i < padding_rows; ++i) {
    logit_rows.push_back(tokens.size());
    tokens.push_back(0);
  }
  const ModelSizes& sizes = model_->sizes;
  const int rows = tokens.size();
  const Tensor incoming = incoming_->View(rows, sizes.incoming_columns);
  const Tensor outgoing = outgoing_->View(rows, sizes.outgoing_columns);
  const Tensor experts =
      experts_->View(rows, step.shows_experts ? plan_.info.experts.columns() : 0);
  Handoff handoff(*backend_, *ranks_, rows, incoming.data, outgoing.data);
  Pass pass = NewPass(step.rows, padding_rows, tokens);
  pass.handoff = &handoff;

  for (const Tensor message : {incoming, experts}) {
    if (sizes.stage.is_first() || message.columns == 0) continue;
    RETURN_IF_ERROR(ranks_->Receive(message));
  }
  RETURN_IF_ERROR(RunLayers(step, pass, logit_rows, experts));
  if (sizes.stage.is_last()) {
    return StepOutputs{logits_->View(step.logit_rows.size(), plan_.info.vocab_size),
                       experts.Rows(0, step.tokens.size())};
  }
  for (const Tensor message : {outgoing, experts}) {
    if (message.columns == 0) continue;
    RETURN_IF_ERROR(ranks_->SendOn(message));
  }
  return StepOutputs();
}

absl::Status Runner::RunLayers(const Step& step, Pass pass, std::span<const int> logit_rows,
                               Tensor experts) {
  const Pass::Tap count_layer = [this](int /*layer*/, Tensor /*output*/) { CountProgress(); };
  pass.tap = &count_layer;
  ExpertRecord record = {experts, plan_.info.experts.ColumnsBefore(pass.stage.first_layer)};
  if (experts.columns > 0) pass.expert_record = &record;
  const Tensor logits = logits_->View(logit_rows.size(), plan_.info.vocab_size);

  backend_->BeginPass(pass.ranges);
  UseAdapters(step.rows, pass);
  absl::Status status;
  if (std::ranges::any_of(pass.tokens, IsWinner)) {
    // Only the leader has logits, and so only it has drawn.
    status = ranks_->CopyFromLeader(*backend_, winners_->View(1, plan_.info.max_logit_rows));
  }
  if (status.ok()) status = model_->Forward(pass, logit_rows, logits, model_->capture);
  backend_->EndPass();
  return status;
}

void Runner::UseAdapters(const StepRows& rows, Pass& pass) {
  const auto is_base = [](const StepRange& range) { return range.adapter == kNoAdapter; };
  if (std::ranges::all_of(rows.ranges, is_base)) return;
  std::vector<const AdapterWeights*> adapters(pass.ranges.size());
  for (size_t i = 0; i < rows.ranges.size(); ++i) {
    if (!is_base(rows.ranges[i])) adapters[i] = adapters_.at(rows.ranges[i].adapter).get();
  }
  pass.adapters = backend_->adapters();
  pass.adapters->UseAdapters(adapters);
}

absl::StatusOr<std::vector<DraftBlock>> Runner::Draft(const Step& step,
                                                      std::span<const RowJob> jobs) {
  PrepareSlots(step);
  if (!model_->sizes.stage.is_last()) return std::vector<DraftBlock>();
  Pass pass = NewPass(step.rows, /*padding_rows=*/0, step.tokens);
  pass.stage = {};  // All of the drafter's layers run.
  const Tensor logits = logits_->View(plan_.info.max_logit_rows, plan_.info.vocab_size);
  return model_->drafter->Propose(pass, logits, jobs, model_->capture);
}

PendingRows Runner::StartLogits(std::span<const Tensor> rows, std::span<const RowJob> jobs) {
  CHECK_LE(jobs.size(), plan_.info.max_logit_rows);
  return backend_->StartLogits(rows, jobs, reinterpret_cast<TokenId*>(winners_->data()));
}

void Runner::PrepareSlots(const Step& step) {
  for (const StepReplay& replay : step.replays) {
    CopySlots(replay.copies);
    const Pass pass = NewPass(replay.rows, /*padding_rows=*/0, /*tokens=*/{});
    backend_->BeginPass(pass.ranges);
    model_->Replay(pass);
    backend_->EndPass();
  }
  CopySlots(step.copies);
}

void Runner::CopySlots(std::span<const SlotCopy> copies) {
  constexpr int kColumns = MemoryPlan::kSlotAlignment / sizeof(float);
  const int rows = plan_.slot_stride / MemoryPlan::kSlotAlignment;
  if (rows == 0) return;  // Only other stages have fixed state.
  const auto view = [&](int32_t slot) {
    return Tensor{reinterpret_cast<float*>(slots_->data() + slot * plan_.slot_stride), rows,
                  kColumns};
  };
  for (const auto [from, to] : copies) backend_->CopyColumns(view(from), 0, view(to), 0, kColumns);
}

int Runner::PaddingRows(const Step& step) const {
  const int rows = step.tokens.size();
  const bool only_decodes = step.rows.ranges.size() == rows && step.logit_rows.size() == rows;
  if (!only_decodes) return 0;
  return std::min(backend_->PaddedRows(rows), plan_.info.max_logit_rows) - rows;
}

Pass Runner::NewPass(const StepRows& rows, int padding_rows, std::span<const TokenId> tokens) {
  int row_count = 0;
  for (size_t group = 0; group < ranges_.size(); ++group) {
    std::vector<RowRange>& ranges = ranges_[group];
    ranges.clear();
    row_count = 0;
    for (const StepRange& range : rows.ranges) {
      const size_t table_size = range.pages.size() / ranges_.size();
      const auto table = std::span(range.pages).subspan(group * table_size, table_size);
      ranges.push_back(
          {row_count, range.rows, range.first_position, table, range.slot, range.held_rows});
      row_count += range.rows;
    }
    // Each is the first position of a sequence that nobody reads.
    for (int i = 0; i < padding_rows; ++i) {
      ranges.push_back({row_count++, 1, 0, padding_pages_, plan_.slots()});
    }
  }
  return {.backend = *backend_,
          .ranks = *ranks_,
          .tokens = tokens,
          .winners = reinterpret_cast<const TokenId*>(winners_->data()),
          .ranges = ranges_[0],
          .cache = {pages_->data(), &model_->sizes.cache, ranges_},
          .scratch = scratch_->View(row_count, model_->sizes.scratch_columns),
          .slots = {slots_->data(), plan_.slot_stride},
          .journal = {reinterpret_cast<float*>(journal_->data()), plan_.info.max_tentative_rows,
                      rows.journal_rows, rows.first_record},
          .stage = model_->sizes.stage};
}

}  // namespace tandem
