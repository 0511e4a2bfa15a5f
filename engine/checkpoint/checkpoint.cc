#include "engine/checkpoint/checkpoint.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "engine/checkpoint/quantized_columns.h"
#include "engine/checkpoint/quantized_rows.h"
#include "engine/checkpoint/tensor_finder.h"

namespace tandem {
namespace {

constexpr uint64_t kComparedBytes = 1 << 20;  // At a time.

DType FloatType(std::string_view name) {
  if (name == "F32") return DType::kFloat32;
  return name == "F16" ? DType::kFloat16 : DType::kBFloat16;
}

class Checkpoint : public WeightSource {
 public:
  Checkpoint(std::filesystem::path folder, Safetensors files, Quantization quantization)
      : finder_(std::move(folder), std::move(files)), quantization_(std::move(quantization)) {}

  bool Has(const std::string& name) const override {
    return finder_.Has(name) || finder_.Has(name + "_blocks") || files_.HasPrefix(name + ".");
  }

  bool Has(const std::string& name, const Extents& extents) const override {
    const StoredTensor* tensor = files_.Find(name);
    return tensor != nullptr && SameShape(tensor->shape, extents);
  }

  absl::StatusOr<bool> Differ(const std::string& name, const std::string& other) const override {
    const StoredTensor* first = files_.Find(name);
    const StoredTensor* second = files_.Find(other);
    if (first == nullptr || second == nullptr) return false;
    // Equal quantised codes may have other scales.
    const bool is_plain = first->type == "BF16" || first->type == "F16" || first->type == "F32";
    if (!is_plain || first->type != second->type || first->bytes != second->bytes) return true;
    std::vector<std::byte> firsts;
    std::vector<std::byte> seconds;
    for (uint64_t at = 0; at < first->bytes; at += kComparedBytes) {
      firsts.resize(std::min(kComparedBytes, first->bytes - at));
      seconds.resize(firsts.size());
      RETURN_IF_ERROR(first->Read(at, firsts));
      RETURN_IF_ERROR(second->Read(at, seconds));
      if (std::memcmp(firsts.data(), seconds.data(), firsts.size()) != 0) return true;
    }
    return false;
  }

  absl::StatusOr<StoredRows> Open(const TensorWindow& window) override {
    if (const std::optional<QuantScheme> scheme = SchemeOf(window)) {
      using enum QuantScheme::Packing;
      const bool transposed = scheme->packing == kAwq || scheme->packing == kGptq;
      return transposed ? columns_.Open(*scheme, window)
                        : OpenQuantizedRows(finder_, *scheme, window);
    }
    ASSIGN_OR_RETURN(const StoredTensor* tensor,
                     finder_.Find(window.name, window.extents, FloatTypes()));
    const MatrixShape shape = {
        .rows = window.rows, .columns = window.columns.count, .type = FloatType(tensor->type)};
    const size_t size = SizeOf(shape.type);
    const size_t row_bytes = window.columns.whole * size;
    const size_t start = window.first_row * row_bytes + window.columns.first * size;
    return StoredRows{shape, [=](int first, std::span<std::byte> out) {
                        return tensor->Read(start + first * row_bytes, out);
                      }};
  }

  absl::StatusOr<std::vector<int64_t>> ReadIndices(const std::string& name, const Extents& extents,
                                                   int end) override {
    ASSIGN_OR_RETURN(const StoredTensor* tensor,
                     finder_.Find(name, extents, {{"I64", 8}, {"I32", 4}}));
    std::vector<int64_t> indices;
    const auto read = [&]<class T>(std::vector<T> stored) {
      stored.resize(tensor->bytes / sizeof(T));
      absl::Status status = tensor->Read(0, std::as_writable_bytes(std::span(stored)));
      indices.assign(stored.begin(), stored.end());
      return status;
    };
    RETURN_IF_ERROR(tensor->type == "I64" ? read(std::vector<int64_t>())
                                          : read(std::vector<int32_t>()));
    for (const int64_t index : indices) {
      if (index < 0 || index >= end) {
        return finder_.Refuse(name, " holds ", index, ", which is outside [0, ", end, ")");
      }
    }
    return indices;
  }

 private:
  // Unset for a plain tensor, and for one that the config does not account for.
  std::optional<QuantScheme> SchemeOf(const TensorWindow& window) const {
    using enum QuantScheme::Packing;
    if (quantization_.rules.empty()) return std::nullopt;
    const std::string_view module = ModuleOf(window.name);
    if (window.extents.size() == 2 && finder_.Has(absl::StrCat(module, ".qweight"))) {
      const std::optional<QuantScheme> awq = quantization_.StoredScheme(module, kAwq);
      return awq ? awq : quantization_.StoredScheme(module, kGptq);
    }
    const std::optional<QuantScheme::Packing> packing = PackingByRows(finder_, window);
    if (!packing) return std::nullopt;
    // These two have no details for the config to add.
    if (packing == kMxFloat4 || packing == kNvFloat4) return QuantScheme{*packing, 4};
    return quantization_.StoredScheme(module, *packing);
  }

  TensorFinder finder_;
  const Safetensors& files_ = finder_.files();
  QuantizedColumns columns_{finder_};
  Quantization quantization_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<WeightSource>> OpenCheckpoint(const std::filesystem::path& folder,
                                                             const Quantization& quantization) {
  ASSIGN_OR_RETURN(Safetensors files, Safetensors::Open(folder));
  return std::make_unique<Checkpoint>(folder, std::move(files), quantization);
}

}  // namespace tandem
