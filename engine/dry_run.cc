#include "engine/dry_run.h"

#include <array>
#include <climits>
#include <set>
#include <string>

#include "absl/status/status_macros.h"
#include "engine/parallel/planned_group.h"
#include "kernels/idle_backend.h"

namespace tandem {
namespace {

class ListingBackend : public IdleBackend {
 public:
  void MatMul(Tensor, const Matrix& weights, Tensor, Tensor) override {
    List({Operation::Kind::kProduct, weights.shape()});
  }
  void Attend(const AttentionShape& shape, Tensor, KvView, Tensor, Tensor) override {
    List({.kind = Operation::Kind::kAttention, .attention = shape});
  }

  const std::vector<Operation>& operations() const { return operations_; }

 private:
  void Attend(const LatentAttendArgs&) override {}
  void Activate(Tensor, Tensor experts, const ExpertWeights& gate_up, Tensor, Tensor) override {
    List({Operation::Kind::kExperts, gate_up.matrices.shape(), experts.columns});
  }
  void Combine(Tensor, ExpertChoices choices, const ExpertWeights& down, Tensor, Tensor,
               Tensor) override {
    List({Operation::Kind::kExperts, down.matrices.shape(), choices.experts.columns});
  }

  void List(const Operation& operation) {
    if (names_.insert(operation.name()).second) operations_.push_back(operation);
  }

  std::set<std::string> names_;
  std::vector<Operation> operations_;
};

class RoutingBackend : public IdleBackend {
 public:
  explicit RoutingBackend(int layers) : layout_{.layers = layers} {}

  void CountLayer() { ++layer_; }
  const ExpertLayout& layout() const { return layout_; }

 private:
  void Route(const Routing& routing, Tensor, const RouterTables&, bool, ExpertChoices) override {
    if (layer_ >= layout_.layers) return;  // It is a drafter's.
    layout_.routed_layers.push_back(layer_);
    layout_.experts = routing.experts;
    layout_.chosen = routing.chosen;
  }

  ExpertLayout layout_;
  int layer_ = 0;
};

// One round for one sequence, in the memory of `pass` and of `logits`.
absl::Status ProposeDry(const EngineDrafter& drafter, Pass pass, Tensor logits) {
  const std::vector<TokenId> block = drafter.Block(0);
  const RowRange range = {.rows = drafter.block_size(), .first_position = 1};
  pass.stage = {};
  pass.tokens = block;
  pass.ranges = {&range, 1};
  pass.scratch.rows = range.rows;
  logits.rows = range.rows + 1;
  const SamplingSettings greedy = {.temperature = 0};
  const RowJob job = {.settings = &greedy};
  return drafter.Propose(pass, logits, {&job, 1}, DraftCapture()).status();
}

struct DryRun {
  Stage stage;
  int ranks = 1;
  const Pass::Tap* tap = nullptr;
};

struct ColumnsTaken {
  int scratch;
  int incoming;
  int outgoing;
};

// Runs every kind of pass for one sequence.
absl::StatusOr<ColumnsTaken> RunDry(const LoadedModel& model, IdleBackend& backend,
                                    const DryRun& run = {}) {
  PlannedGroup group(run.ranks);
  float nowhere = 0;  // Every address is counted from here, and none is followed.
  auto* bytes = reinterpret_cast<std::byte*>(&nowhere);
  const std::array<TokenId, 1> tokens = {0};
  const std::array<RowRange, 1> ranges = {{{.rows = 1}}};
  int least_free_columns = INT_MAX;
  Handoff handoff(backend, group, /*rows=*/1, &nowhere, &nowhere);
  const Pass pass = {.backend = backend,
                     .ranks = group,
                     .tokens = tokens,
                     .ranges = ranges,
                     .cache = {bytes, &model.sizes.cache},
                     .scratch = {&nowhere, 1, INT_MAX},
                     .slots = {bytes},
                     .journal = {&nowhere},
                     .tap = run.tap,
                     .least_free_columns = &least_free_columns,
                     .stage = run.stage,
                     .handoff = &handoff};
  const Tensor logits = {&nowhere, 1, model.sizes.shape.vocab_size};
  RETURN_IF_ERROR(model.Forward(pass, std::array{0}, logits, DraftCapture()));
  model.Replay(pass);
  if (model.drafter != nullptr && run.stage.is_last()) {
    RETURN_IF_ERROR(ProposeDry(*model.drafter, pass, logits));
  }
  return ColumnsTaken{INT_MAX - least_free_columns, handoff.incoming_columns(),
                      handoff.outgoing_columns()};
}

}  // namespace

absl::Status MeasureColumns(const LoadedModel& model, int ranks, ModelSizes& sizes) {
  IdleBackend backend;
  ASSIGN_OR_RETURN(const ColumnsTaken taken, RunDry(model, backend, {sizes.stage, ranks}));
  sizes.scratch_columns = taken.scratch;
  sizes.incoming_columns = taken.incoming;
  sizes.outgoing_columns = taken.outgoing;
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Operation>> ListOperations(const LoadedModel& model) {
  ListingBackend backend;
  RETURN_IF_ERROR(RunDry(model, backend).status());
  return backend.operations();
}

absl::StatusOr<ExpertLayout> FindExpertLayout(const LoadedModel& model) {
  RoutingBackend backend(model.sizes.shape.layers);
  const Pass::Tap tap = [&](int /*layer*/, Tensor /*output*/) { backend.CountLayer(); };
  RETURN_IF_ERROR(RunDry(model, backend, {.tap = &tap}).status());
  return backend.layout();
}

}  // namespace tandem
