#pragma once

#include "kernels/backend.h"
#include "kernels/ops/delta_attention.h"
#include "kernels/ops/experts.h"
#include "kernels/ops/hyper_connections.h"
#include "kernels/ops/latent_attention.h"

namespace tandem {

// A backend that has no memory and whose operations do nothing. A pass on it shows what the pass
// would take.
class IdleBackend : public Backend, ExpertOps, HyperOps, LatentOps, RecurrentOps {
 public:
  std::string numeric_class() const override { return "idle"; }
  size_t FreeMemory() const override { return 0; }

  absl::StatusOr<std::unique_ptr<Buffer>> Allocate(size_t) override { return Unable(); }
  absl::StatusOr<std::unique_ptr<Matrix>> NewMatrix(const MatrixShape&) override {
    return Unable();
  }
  absl::StatusOr<std::shared_ptr<Transport>> Connect(const TransportSetup&) override {
    return Unable();
  }

  absl::StatusOr<std::vector<float>> Download(Tensor in) override {
    return std::vector<float>(in.size());
  }
  absl::StatusOr<std::vector<ProcessedRow>> ProcessLogits(std::span<const Tensor> rows,
                                                          std::span<const RowJob>) override {
    return std::vector<ProcessedRow>(rows.size());
  }

  void WriteRows(Matrix&, int, std::span<const std::byte>) override {}
  void Upload(std::span<const float>, Tensor) override {}
  void Embed(const Matrix&, std::span<const TokenId>, const TokenMap&, Tensor) override {}
  void GatherRows(Tensor, std::span<const int>, Tensor) override {}
  void CopyColumns(Tensor, int, Tensor, int, int) override {}
  void JoinParts(Tensor, Tensor) override {}
  void MergeParts(Tensor, Tensor) override {}
  void Add(Tensor, Tensor) override {}
  void Rescale(Tensor, float, float) override {}
  void GateValues(const Activation&, Tensor, Tensor) override {}
  void RmsNorm(Tensor, Tensor, float, Tensor) override {}
  void MatMul(Tensor, const Matrix&, Tensor, Tensor) override {}
  size_t KvBytesPerPage(const AttentionShape&) const override { return 0; }
  void BeginPass(std::span<const RowRange>) override {}
  void UsePages(std::span<const RowRange>) override {}
  void Rotation(const RotationArgs&, Tensor) override {}
  void RotateAndStore(const AttentionShape&, const HeadNorms&, Tensor, Tensor, KvView) override {}
  void Attend(const AttentionShape&, Tensor, KvView, Tensor, Tensor) override {}

  ExpertOps& experts() override { return *this; }
  HeadOps& heads() override { return *this; }
  HyperOps& hyper() override { return *this; }
  LatentOps& latent() override { return *this; }
  RecurrentOps& recurrent() override { return *this; }

 private:
  static absl::Status Unable() { return absl::UnimplementedError("the idle backend only idles"); }

  void Route(const Routing&, Tensor, const RouterTables&, bool, ExpertChoices) override {}
  void Activate(Tensor, Tensor, const ExpertWeights&, Tensor, Tensor) override {}
  void Combine(Tensor, ExpertChoices, const ExpertWeights&, Tensor, Tensor, Tensor) override {}
  void GateRows(Tensor, Tensor) override {}

  void Normalize(Heads, Tensor, Tensor, float, Heads) override {}
  void Rotate(Heads, Tensor, Pairing, Heads) override {}
  void Gate(Heads, Heads) override {}

  void Collapse(const StreamMixing&, Tensor, Tensor, Tensor, Tensor) override {}
  void Expand(Tensor, Tensor, Tensor) override {}
  size_t BytesPerSlot(const Ring&) const override { return 0; }
  void Remember(Tensor, const Ring&) override {}
  void ListWindow(Tensor, const Ring&, Tensor, const void**) override {}
  void Pool(const Pooling&, Tensor, const Ring&, Tensor) override {}

  size_t BytesPerPage(const EntryCache&) const override { return 0; }
  void Store(Heads, const EntryCache&) override {}
  void LoadPrevious(const EntryCache&, Tensor) override {}
  void Select(Heads, Heads, const EntryCache&, Selection) override {}
  void Attend(const LatentAttendArgs&) override {}

  size_t DeltaStateBytes(const DeltaShape&) const override { return 0; }
  void DeltaAttend(const DeltaArgs&) override {}
  void MixDepths(Tensor, Tensor, float, Tensor) override {}
  void Clear(Tensor) override {}
};

}  // namespace tandem
