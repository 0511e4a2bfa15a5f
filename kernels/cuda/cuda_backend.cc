#include <algorithm>
#include <map>
#include <utility>

#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "kernels/cuda/adapters/adapter_ops.h"
#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/card.h"
#include "kernels/cuda/hopper/calls.h"
#include "kernels/cuda/kernel_table.h"
#include "kernels/cuda/logits/logits.h"
#include "kernels/cuda/products/matmul.h"
#include "kernels/cuda/row_ops.h"
#include "kernels/cuda/steps/steps.h"
#include "kernels/cuda/transport.h"
#include "kernels/cuda_module.h"
#include "kernels/ops/latent_attention.h"

namespace tandem {
namespace cuda {
namespace {

constexpr size_t kLeastWorkspace = 32 << 20;
constexpr size_t kMostWorkspace = 256 << 20;
// Graphs, kernels at their first launch, a large step's inputs and parked logits all take memory
// after the cache has been sized. So whatever the memory fraction, a 32nd of the card stays free,
// up to this much.
constexpr size_t kMostMargin = size_t{1} << 30;
// A pass whose ranges are no longer than this is a decode step or a check of drafts.
constexpr int kMaxRepeatingRows = 16;
constexpr size_t kLeastPageRoom = 1024;
// The rows of a tensor core's tile, within which more rows cost a product nothing.
constexpr int kLeastPaddingStep = 8;

size_t HeldBackBytes(const Card& card, double memory_fraction) {
  const size_t unwanted = static_cast<double>(card.memory) * (1 - memory_fraction);
  return std::max(unwanted, std::min(card.memory / 32, kMostMargin));
}

// Device memory that kernels keep their books in.
struct Books {
  std::byte library_scratch[hopper::kScratchBytes];
  int arrivals[kArrivalCounters];
  int expert_starts[kMaxExperts + 1];
};

class DeviceBuffer : public Buffer {
 public:
  DeviceBuffer(std::shared_ptr<Stream> stream, std::byte* data)
      : stream_(std::move(stream)), data_(data) {}
  DeviceBuffer(const DeviceBuffer&) = delete;
  DeviceBuffer& operator=(const DeviceBuffer&) = delete;
  ~DeviceBuffer() override { stream_->Free(data_); }

  std::byte* data() const override { return data_; }

 private:
  std::shared_ptr<Stream> stream_;
  std::byte* data_;
};

class CudaBackend : public Backend {
 public:
  CudaBackend(Card card, const CudaOptions& options)
      : card_(std::move(card)),
        held_back_(HeldBackBytes(card_, options.memory_fraction)),
        stream_(std::make_shared<Stream>(card_.index)),
        context_{options.precision, *stream_, card_.multiprocessors, card_.max_shared_bytes} {}

  absl::Status Start(const CudaOptions& options) {
    if (options.multiprocessors > 0) context_.multiprocessors = options.multiprocessors;
    const size_t usual = std::clamp(card_.memory / 64, kLeastWorkspace, kMostWorkspace);
    const size_t bytes = options.workspace_bytes > 0 ? options.workspace_bytes : usual;
    ASSIGN_OR_RETURN(workspace_, Allocate(bytes));
    context_.workspace = {workspace_->data(), bytes};
    ASSIGN_OR_RETURN(books_, Allocate(sizeof(Books)));
    auto* books = reinterpret_cast<Books*>(books_->data());
    context_.library_scratch = books->library_scratch;
    context_.arrivals = books->arrivals;
    context_.expert_starts = books->expert_starts;
    context_.kernels = &kernels_;
    context_.fp8_arithmetic = options.fp8_arithmetic;
    if (options.dependent_launches && card_.architecture >= kHopperArchitecture) {
      stream_->AllowDependentLaunches();
    }
    adapters_ = NewAdapterOps(*this, context_);
    experts_ = NewExpertOps(context_);
    hyper_ = NewHyperOps(context_);
    latent_ = NewLatentOps(context_);
    recurrent_ = NewRecurrentOps(context_);
    // Shows now, rather than after loading, whether the kernels run on this card.
    const Tensor probe = workspace_->View(1, 1);
    Add(probe, probe);
    return Download(probe).status();
  }

  std::string numeric_class() const override {
    const bool emulated = absl::StartsWith(card_.name, "Emulated");
    return absl::StrCat("cuda-", emulated ? "emulated" : absl::StrCat("sm", card_.architecture),
                        context_.precision == Precision::kFloat32 ? "-f32" : "-bf16",
                        context_.fp8_arithmetic ? "_fp8" : "");
  }

  size_t FreeMemory() const override {
    return std::max(card_.FreeMemory(), held_back_) - held_back_;
  }

  uint64_t progress() const override { return stream_->progress(); }

  absl::StatusOr<std::unique_ptr<Buffer>> Allocate(size_t bytes) override {
    if (std::byte* data = stream_->Allocate(bytes)) {
      return std::make_unique<DeviceBuffer>(stream_, data);
    }
    RETURN_IF_ERROR(stream_->status());
    return absl::ResourceExhaustedError(
        absl::StrCat("GPU ", card_.index, " is out of memory: ", bytes >> 20,
                     " MiB more are needed, and ", card_.FreeMemory() >> 20, " of its ",
                     card_.memory >> 20, " are free (see --tensor-parallel)"));
  }

  absl::StatusOr<std::unique_ptr<Matrix>> NewMatrix(const MatrixShape& shape) override {
    const MatrixView layout = DeviceMatrix::Layout(shape, context_);
    ASSIGN_OR_RETURN(std::unique_ptr<Buffer> buffer, Allocate(layout.bytes * shape.count));
    return std::make_unique<DeviceMatrix>(shape, layout, std::move(buffer));
  }

  void WriteRows(Matrix& matrix, int first_row, std::span<const std::byte> values) override {
    const size_t row_bytes = matrix.shape().row_bytes();
    InPieces(values, row_bytes, [&](size_t first, int rows, const std::byte* staged) {
      cuda::WriteRows(context_, static_cast<DeviceMatrix&>(matrix), first_row + first, rows,
                      staged);
    });
  }

  void Upload(std::span<const float> values, Tensor out) override {
    InPieces(std::as_bytes(values), sizeof(float),
             [&](size_t first, int count, const std::byte* staged) {
               auto* from = const_cast<float*>(reinterpret_cast<const float*>(staged));
               CopyColumns({from, 1, count}, 0, {out.data + first, 1, count}, 0, count);
             });
  }

  absl::StatusOr<std::vector<float>> Download(Tensor in) override {
    std::vector<float> values(in.size());
    RETURN_IF_ERROR(stream_->Read(in.data, std::as_writable_bytes(std::span(values))));
    return values;
  }

  void Embed(const Matrix& table, std::span<const TokenId> tokens, const TokenMap& map,
             Tensor out) override {
    cuda::Embed(context_, static_cast<const DeviceMatrix&>(table), stream_->Stage(tokens), map,
                out);
  }

  void GatherRows(Tensor in, std::span<const int> rows, Tensor out) override {
    cuda::GatherRows(context_, in, stream_->Stage(rows), out);
  }

  void CopyColumns(Tensor in, int in_first, Tensor out, int out_first, int count) override {
    cuda::CopyColumns(context_, in, in_first, out, out_first, count);
  }

  void JoinParts(Tensor parts, Tensor out) override { cuda::JoinParts(context_, parts, out); }
  void MergeParts(Tensor parts, Tensor out) override { cuda::MergeParts(context_, parts, out); }

  void Rescale(Tensor values, float factor, float bound) override {
    cuda::Rescale(context_, values, factor, bound);
  }

  void GateValues(const Activation& activation, Tensor gates, Tensor values) override {
    cuda::GateValues(context_, activation, gates, values);
  }

  void Add(Tensor addend, Tensor sum) override {
    RunStep(context_, AddStep{addend.data, sum.data, sum.size()});
  }

  void RmsNorm(Tensor in, Tensor weight, float epsilon, Tensor out) override {
    RunStep(context_, NormStep{in, out, /*addend=*/nullptr, weight.data, epsilon});
  }

  void AddAndNorm(Tensor addend, Tensor sum, Tensor weight, float epsilon, Tensor out) override {
    RunStep(context_, NormStep{sum, out, addend.data, weight.data, epsilon});
  }

  void MatMul(Tensor in, const Matrix& weights, Tensor bias, Tensor out) override {
    cuda::MatMul(context_, in, static_cast<const DeviceMatrix&>(weights), bias, out);
  }

  size_t KvBytesPerPage(const AttentionShape& shape) const override {
    return KvLayout::For(shape, context_).bytes(shape.kv_heads);
  }

  void BeginPass(std::span<const RowRange> ranges) override {
    const auto is_short = [](const RowRange& range) { return range.rows <= kMaxRepeatingRows; };
    stream_->BeginPass(/*repeat=*/std::ranges::all_of(ranges, is_short));
    ++context_.pass_number;
    staged_passes_.clear();
    UsePages(ranges);
  }

  void UsePages(std::span<const RowRange> ranges) override {
    const auto [staged, is_new] = staged_passes_.try_emplace(ranges.data());
    if (is_new) staged->second = StagePass(ranges);
    context_.ranges = ranges;
    context_.pass = staged->second;
  }

  void EndPass() override { stream_->EndPass(); }

  void Rotation(const RotationArgs& args, Tensor out) override {
    cuda::Rotation(context_, args, out);
  }

  void RotateAndStore(const AttentionShape& shape, const HeadNorms& norms, Tensor rotation,
                      Tensor qkv, KvView cache) override {
    cuda::RotateAndStore(context_, shape, norms, rotation, qkv, cache);
  }

  void Attend(const AttentionShape& shape, Tensor qkv, KvView cache, Tensor sinks,
              Tensor out) override {
    attention_.Attend(shape, qkv, cache, sinks, out);
  }

  absl::StatusOr<std::vector<ProcessedRow>> ProcessLogits(std::span<const Tensor> rows,
                                                          std::span<const RowJob> jobs) override {
    return cuda::ProcessLogits(context_, rows, jobs);
  }

  PendingRows StartLogits(std::span<const Tensor> rows, std::span<const RowJob> jobs,
                          TokenId* winners) override {
    return cuda::StartLogits(context_, rows, jobs, winners);
  }

  ExpertOps& experts() override { return *experts_; }
  HeadOps& heads() override { return *latent_; }
  HyperOps& hyper() override { return *hyper_; }
  LatentOps& latent() override { return *latent_; }
  RecurrentOps& recurrent() override { return *recurrent_; }
  AdapterOps* adapters() override { return adapters_.get(); }

  absl::StatusOr<std::shared_ptr<Transport>> Connect(const TransportSetup& setup) override {
    return cuda::Connect(context_, setup);
  }

  bool asynchronous() const override { return true; }

  // A product copies its rows 16 bytes at a time.
  Tensor AsOperand(Tensor memory) const override {
    const bool aligned =
        reinterpret_cast<uintptr_t>(memory.data) % 16 == 0 && memory.columns % 8 == 0;
    memory.operand = aligned && context_.precision == Precision::kBFloat16;
    return memory;
  }

  FastKernels* fast_kernels() override { return kernels_.empty() ? nullptr : &kernels_; }

  // 1, 2, 4, 8, 16, 24, ... 64, 80, ... 128, 160: from 32 on, less than a fifth is padding.
  int PaddedRows(int rows) const override {
    if (rows <= kLeastPaddingStep) return Bucket(rows);
    const int step = std::max(kLeastPaddingStep, Bucket(rows) / 8);
    return DivideUp(rows, step) * step;
  }

  absl::Status Synchronize() override { return stream_->Synchronize(); }
  absl::Status health() const override { return stream_->status(); }
  bool needs_warm_up() const override { return true; }
  void DisableGraphs() override { stream_->DisableGraphs(); }

 private:
  PassView StagePass(std::span<const RowRange> ranges) {
    ranges_.clear();
    row_ranges_.clear();
    pages_.clear();
    for (const RowRange& range : ranges) {
      row_ranges_.insert(row_ranges_.end(), range.rows, ranges_.size());
      ranges_.push_back({range.first_row, range.rows, range.first_position,
                         static_cast<int>(pages_.size()), range.slot, range.held_rows});
      pages_.insert(pages_.end(), range.pages.begin(), range.pages.end());
    }
    return {stream_->Stage<DeviceRange>(ranges_), stream_->Stage<int>(row_ranges_),
            stream_->Stage<int32_t>(pages_, Bucket(std::max(pages_.size(), kLeastPageRoom))),
            static_cast<int>(ranges.size())};
  }

  // Stages whole items, a piece at a time, and calls use(first item, items, their device address).
  template <class Use>
  void InPieces(std::span<const std::byte> bytes, size_t item_bytes, Use use) {
    const size_t items = bytes.size() / item_bytes;
    const size_t most = std::max<size_t>(Stream::kPieceBytes / item_bytes, 1);
    for (size_t first = 0; first < items; first += most) {
      const size_t count = std::min(most, items - first);
      use(first, count, stream_->Stage(bytes.subspan(first * item_bytes, count * item_bytes)));
      stream_->Flush();
    }
  }

  const Card card_;
  const size_t held_back_;  // Bytes of the card that are never counted as free.
  std::shared_ptr<Stream> stream_;
  std::unique_ptr<Buffer> workspace_;
  std::unique_ptr<Buffer> books_;
  Context context_;
  KernelTable kernels_{card_, context_};
  Attention attention_{context_};
  std::shared_ptr<AdapterOps> adapters_;
  std::shared_ptr<ExpertOps> experts_;
  std::shared_ptr<HyperOps> hyper_;
  std::shared_ptr<LatentOps> latent_;
  std::shared_ptr<RecurrentOps> recurrent_;

  // Where the current pass lies on the device, for each cache group that it has used.
  std::map<const RowRange*, PassView> staged_passes_;
  // One of those, on its way to the device.
  std::vector<DeviceRange> ranges_;
  std::vector<int> row_ranges_;
  std::vector<int32_t> pages_;
};

absl::StatusOr<CudaDevice> Open(const CudaOptions& options) {
  ASSIGN_OR_RETURN(const Card card, Card::Find(options.gpu));
  if (options.fp8_arithmetic && card.architecture != kHopperArchitecture) {
    return absl::InvalidArgumentError(
        absl::StrCat("--fp8-arithmetic needs an sm_90 GPU, such as an H100; ", card.name, " is sm_",
                     card.architecture));
  }
  auto backend = std::make_unique<CudaBackend>(card, options);
  RETURN_IF_ERROR(backend->Start(options));
  return CudaDevice{std::move(backend),
                    absl::StrCat("GPU ", card.index, ", ", card.name, " (sm_", card.architecture,
                                 ", ", card.memory >> 20, " MiB)")};
}

}  // namespace
}  // namespace cuda

extern "C" __attribute__((visibility("default")))
const CudaModule kTandemCudaModule = {TANDEM_VERSION, cuda::Open};

}  // namespace tandem
