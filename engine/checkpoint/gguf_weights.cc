#include "engine/checkpoint/gguf_weights.h"

#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_join.h"
#include "engine/checkpoint/ggml_blocks.h"
#include "engine/checkpoint/gguf_names.h"
#include "engine/checkpoint/weight_file.h"
#include "kernels/formats/convert.h"

namespace tandem {
namespace {

constexpr int kMaxRopeDivisors = 1 << 12;

// Where transformers' row of a query or key projection is stored. In a head of 6, the rows
// 0 1 2 3 4 5 are stored in the order 0 3 1 4 2 5.
int64_t InterleavedRow(int64_t row, int head_dim) {
  if (head_dim == 0) return row;
  const int64_t in_head = row % head_dim;
  const int half = head_dim / 2;
  return row - in_head + 2 * (in_head % half) + in_head / half;
}

// The rows of one tensor in its file.
class GgufTensorReader {
 public:
  // `model` must outlive it.
  static absl::StatusOr<GgufTensorReader> Of(const GgufModel& model,
                                             const GgufModel::PlacedTensor& tensor,
                                             std::shared_ptr<const WeightFile> file) {
    const absl::StatusOr<GgmlRows> rows = GgmlRows::Of(tensor.type, tensor.shape.back());
    if (!rows.ok()) return model.Refuse("tensor ", tensor.name, " ", rows.status().message());
    return GgufTensorReader(model, tensor, *rows, std::move(file));
  }

  const MatrixShape& shape() const { return rows_.shape(); }

  absl::Status CheckIsInFile() const {
    const uint64_t rows = ElementCount(tensor_->shape) / tensor_->shape.back();
    const uint64_t end = tensor_->offset + rows * rows_.stored_row_bytes();
    return end <= file_->size() ? absl::OkStatus() : file_->Truncated(end);
  }

  // Fills `out` with rows from `first` on, as Backend::WriteRows takes them.
  absl::Status Read(int64_t first, int interleaved_head, std::span<std::byte> out) const {
    const size_t stride = rows_.stored_row_bytes();
    const size_t count = out.size() / shape().row_bytes();
    std::vector<std::byte> stored(count * stride);
    const size_t run = interleaved_head == 0 ? count : 1;  // The rows that lie together.
    for (size_t row = 0; row < count; row += run) {
      const uint64_t from = InterleavedRow(first + row, interleaved_head) * stride;
      RETURN_IF_ERROR(file_->Read(tensor_->offset + from,
                                  std::span(stored).subspan(row * stride, run * stride)));
    }
    const absl::Status status = rows_.Convert(stored, out);
    return status.ok() ? status : model_->Refuse("tensor ", tensor_->name, " ", status.message());
  }

  absl::StatusOr<std::vector<float>> ReadVector() const {
    std::vector<std::byte> row(shape().row_bytes());
    RETURN_IF_ERROR(Read(0, /*interleaved_head=*/0, row));
    std::vector<float> values(shape().columns);
    WidenRow(shape(), row.data(), values.data());
    return values;
  }

 private:
  GgufTensorReader(const GgufModel& model, const GgufTensor& tensor, const GgmlRows& rows,
                   std::shared_ptr<const WeightFile> file)
      : model_(&model), tensor_(&tensor), rows_(rows), file_(std::move(file)) {}

  const GgufModel* model_;
  const GgufTensor* tensor_;
  GgmlRows rows_;
  std::shared_ptr<const WeightFile> file_;
};

class GgufWeights : public WeightSource {
 public:
  absl::Status Load(const std::filesystem::path& file, bool headers_only) {
    ASSIGN_OR_RETURN(model_, GgufModel::Open(file));
    ASSIGN_OR_RETURN(views_, NameGgufTensors(model_));
    for (const std::filesystem::path& part : model_.parts) {
      ASSIGN_OR_RETURN(files_.emplace_back(), WeightFile::Open(part));
    }
    for (const auto& [name, tensor] : model_.tensors) {
      ASSIGN_OR_RETURN(const GgufTensorReader reader, ReaderOf(tensor));
      if (headers_only) continue;
      RETURN_IF_ERROR(reader.CheckIsInFile());
    }
    return absl::OkStatus();
  }

  bool Has(const std::string& name) const override {
    const auto next = views_.lower_bound(name + ".");
    return views_.contains(name) || (next != views_.end() && next->first.starts_with(name + "."));
  }

  bool Has(const std::string& name, const Extents& extents) const override {
    const auto found = views_.find(name);
    return found != views_.end() && ElementCount(found->second.shape) == ElementCount(extents) &&
           found->second.shape.back() == extents.back();
  }

  absl::StatusOr<StoredRows> Open(const TensorWindow& window) override {
    const auto found = views_.find(window.name);
    if (found == views_.end()) return model_.Refuse("it has no tensor for ", window.name);
    const GgufView& view = found->second;
    if (!Has(window.name, window.extents)) {
      return model_.Refuse("tensor ", view.tensor->name, " has shape [",
                           absl::StrJoin(view.shape, ", "), "]; the metadata implies [",
                           absl::StrJoin(window.extents, ", "), "]");
    }
    opened_.insert(window.name);
    ASSIGN_OR_RETURN(const GgufTensorReader reader, ReaderOf(*view.tensor));
    if (window.extents.size() == 1) return VectorRows(reader, view, window.columns);
    MatrixShape shape = reader.shape();
    shape.rows = window.rows;
    const int64_t top = view.first_row + window.first_row;
    return StoredRows{shape, [reader, top, &view](int first, std::span<std::byte> out) {
                        return reader.Read(top + first, view.interleaved_head, out);
                      }};
  }

  absl::StatusOr<std::vector<int64_t>> ReadIndices(const std::string& name,
                                                   const Extents& /*extents*/,
                                                   int /*end*/) override {
    return model_.Refuse("it has no tensor for ", name);
  }

  // The metadata does not announce every feature, so an unused tensor may be one that is missed.
  absl::Status CheckAllUsed() const override {
    for (const auto& [name, view] : views_) {
      if (opened_.contains(name)) continue;
      return model_.Refuse("tensor ", view.tensor->name,
                           " is not supported: the model that the metadata describes has no ",
                           name);
    }
    return absl::OkStatus();
  }

 private:
  absl::StatusOr<GgufTensorReader> ReaderOf(const GgufModel::PlacedTensor& tensor) const {
    return GgufTensorReader::Of(model_, tensor, files_[tensor.part]);
  }

  static StoredRows VectorRows(const GgufTensorReader& reader, const GgufView& view, Slice part) {
    const auto read = [reader, part, &view](int, std::span<std::byte> out) -> absl::Status {
      ASSIGN_OR_RETURN(const std::vector<float> stored, reader.ReadVector());
      for (int i = 0; i < part.count; ++i) {
        const float value = stored[InterleavedRow(part.first + i, view.interleaved_head)];
        StoreValue(value - view.added, DType::kFloat32, &out[i * sizeof(float)]);
      }
      return absl::OkStatus();
    };
    return {{.rows = 1, .columns = part.count, .type = DType::kFloat32}, read};
  }

  GgufModel model_;
  std::map<std::string, GgufView> views_;
  std::vector<std::shared_ptr<const WeightFile>> files_;  // One for each part.
  std::set<std::string> opened_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<WeightSource>> OpenGgufWeights(const std::filesystem::path& file,
                                                              bool headers_only) {
  auto weights = std::make_unique<GgufWeights>();
  RETURN_IF_ERROR(weights->Load(file, headers_only));
  return weights;
}

absl::Status AddRopeDivisors(const std::filesystem::path& file, Json& config) {
  ASSIGN_OR_RETURN(const GgufModel model, GgufModel::Open(file));
  const auto found = model.tensors.find(kRopeDivisorsTensor);
  if (found == model.tensors.end()) return absl::OkStatus();
  const GgufModel::PlacedTensor& tensor = found->second;
  const int frequencies = config["head_dim"].get<int>() / 2;
  if (config.contains("rope_scaling") || tensor.shape != Extents{frequencies} ||
      frequencies > kMaxRopeDivisors) {
    return model.Refuse("tensor ", tensor.name,
                        " must have one value for each pair in a head, and excludes rope.scaling");
  }
  ASSIGN_OR_RETURN(auto part, WeightFile::Open(model.parts[tensor.part]));
  ASSIGN_OR_RETURN(const auto reader, GgufTensorReader::Of(model, tensor, std::move(part)));
  std::vector<float> divisors(frequencies, 1);
  if (reader.CheckIsInFile().ok()) {
    ASSIGN_OR_RETURN(divisors, reader.ReadVector());
  }
  // LongRoPE is transformers' way to give each frequency a divisor of its own.
  config["rope_scaling"] = {
      {"rope_type", "longrope"},
      {"short_factor", divisors},
      {"long_factor", divisors},
      {"attention_factor", 1},
      {"original_max_position_embeddings", config["max_position_embeddings"]}};
  return absl::OkStatus();
}

}  // namespace tandem
