#include "engine/checkpoint/checkpoint.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "engine/checkpoint/safetensors.h"
#include "kernels/formats/convert.h"

namespace tandem {
namespace {

constexpr uint64_t kComparedBytes = 1 << 20;  // At a time.

// Far above any real scale. Kernels fold a factor of 2^120 into it, which must not overflow.
constexpr float kFloat8ScaleBound = 256;

// The safetensors types that a tensor may have, with the size of each.
using Types = std::vector<std::pair<std::string_view, size_t>>;

DType FloatType(std::string_view name) {
  if (name == "F32") return DType::kFloat32;
  return name == "F16" ? DType::kFloat16 : DType::kBFloat16;
}

bool SameShape(Extents a, Extents b) {
  std::erase(a, 1);
  std::erase(b, 1);
  return a == b;
}

std::string Show(const Extents& extents) {
  return absl::StrCat("[", absl::StrJoin(extents, ", "), "]");
}

int64_t Blocks(int64_t size, int block) { return (size + block - 1) / block; }

bool Contains(std::span<const std::byte> bytes, int value) {
  return std::memchr(bytes.data(), value, bytes.size()) != nullptr;
}

// The codes or the scales of a quantised matrix, which a backend takes row by row in turn.
struct Stripe {
  const StoredTensor* tensor;
  size_t bytes;  // Of a row.

  // Puts one row at each multiple of `stride` in `out`.
  absl::Status Read(int64_t first_row, std::span<std::byte> out, size_t stride) const {
    const size_t rows = Blocks(out.size(), stride);
    std::vector<std::byte> stored(rows * bytes);
    RETURN_IF_ERROR(tensor->Read(first_row * bytes, stored));
    for (size_t row = 0; row < rows; ++row) {
      std::memcpy(&out[row * stride], &stored[row * bytes], bytes);
    }
    return absl::OkStatus();
  }
};

class Checkpoint : public WeightSource {
 public:
  Checkpoint(std::filesystem::path folder, Safetensors files, Quantization quantization)
      : folder_(std::move(folder)),
        files_(std::move(files)),
        quantization_(std::move(quantization)) {}

  bool Has(const std::string& name) const override {
    return files_.Find(name) != nullptr || files_.HasPrefix(name + ".");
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
    if (quantization_.float4_experts && Has(window.name + "_blocks")) {
      return OpenFloat4(window, window.name + "_blocks", window.name + "_scales");
    }
    if (window.extents.size() == 2 && (quantization_.float8 || quantization_.float4_experts)) {
      const std::string packed = window.name + "_packed";
      if (Has(packed)) return OpenFloat4(window, packed, window.name + "_scale");
      const StoredTensor* tensor = files_.Find(window.name);
      const std::string type = tensor != nullptr ? tensor->type : "";
      if (type == "I8" || type == "U8") return OpenFloat4(window, window.name, ScaleName(window));
      if (type == "F8_E4M3" && quantization_.float8) return OpenFloat8(window);
    }
    ASSIGN_OR_RETURN(const StoredTensor* tensor,
                     Find(window.name, window.extents, {{"BF16", 2}, {"F16", 2}, {"F32", 4}}));
    ASSIGN_OR_RETURN(const MatrixShape shape,
                     quantization_.ShapeOf(window, FloatType(tensor->type)));
    const size_t size = SizeOf(shape.type);
    const size_t row_bytes = window.columns.whole * size;
    const size_t start = window.first_row * row_bytes + window.columns.first * size;
    return StoredRows{shape, [=](int first, std::span<std::byte> out) {
                        return tensor->Read(start + first * row_bytes, out);
                      }};
  }

  absl::StatusOr<std::vector<int64_t>> ReadIndices(const std::string& name, const Extents& extents,
                                                   int end) override {
    ASSIGN_OR_RETURN(const StoredTensor* tensor, Find(name, extents, {{"I64", 8}, {"I32", 4}}));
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
        return Refuse(name, " holds ", index, ", which is outside [0, ", end, ")");
      }
    }
    return indices;
  }

 private:
  template <class... Reason>
  absl::Status Refuse(const std::string& name, const Reason&... reason) const {
    return absl::InvalidArgumentError(absl::StrCat(folder_.string(), ": tensor ", name, reason...));
  }

  absl::StatusOr<const StoredTensor*> Find(const std::string& name, const Extents& extents,
                                           const Types& types) const {
    const StoredTensor* tensor = files_.Find(name);
    if (tensor == nullptr) return Refuse(name, " is missing");
    const auto type = std::ranges::find(types, tensor->type, &Types::value_type::first);
    if (type == types.end()) {
      const auto name_of = [](std::string* out, const auto& one) { out->append(one.first); };
      return Refuse(name, " is ", tensor->type, "; config.json implies one of ",
                    absl::StrJoin(types, ", ", name_of));
    }
    if (!SameShape(tensor->shape, extents)) {
      return Refuse(name, " has shape ", Show(tensor->shape), "; config.json implies ",
                    Show(extents));
    }
    uint64_t bytes = type->second;
    for (const int64_t extent : extents) bytes *= extent;
    if (bytes == tensor->bytes) return tensor;
    return Refuse(name, " has ", tensor->bytes, " bytes; its shape needs ", bytes);
  }

  // DeepSeek V4's name if that is present, or else everyone else's.
  std::string ScaleName(const TensorWindow& window) const {
    const std::string beside = absl::StrCat(absl::StripSuffix(window.name, "weight"), "scale");
    return Has(beside) ? beside : window.name + "_scale_inv";
  }

  absl::StatusOr<StoredRows> OpenFloat8(const TensorWindow& window) const {
    ASSIGN_OR_RETURN(const MatrixShape shape, quantization_.ShapeOf(window, DType::kFloat8));
    ASSIGN_OR_RETURN(const StoredTensor* codes,
                     Find(window.name, window.extents, {{"F8_E4M3", 1}}));
    const Extents blocks = {Blocks(window.extents[0], quantization_.block_rows),
                            Blocks(window.extents[1], quantization_.block_columns)};
    ASSIGN_OR_RETURN(const StoredTensor* scales,
                     Find(ScaleName(window), blocks, {{"F32", 4}, {"BF16", 2}, {"F8_E8M0", 1}}));
    const Stripe stripe = {codes, shape.value_bytes()};
    return StoredRows{
        shape, [=, this](int first, std::span<std::byte> out) -> absl::Status {
          RETURN_IF_ERROR(stripe.Read(window.first_row + first, out, shape.row_bytes()));
          std::vector<float> row_scales;
          for (int64_t row = window.first_row + first; !out.empty(); ++row) {
            if (row_scales.empty() || row % quantization_.block_rows == 0) {
              ASSIGN_OR_RETURN(row_scales, ReadRowScales(window, shape, *scales, row));
            }
            const std::span<const std::byte> row_codes = out.first(stripe.bytes);
            if (Contains(row_codes, 0x7F) || Contains(row_codes, 0xFF)) {
              return Refuse(window.name, " holds NaN");
            }
            std::memcpy(&out[stripe.bytes], row_scales.data(), sizeof(float) * row_scales.size());
            out = out.subspan(shape.row_bytes());
          }
          return absl::OkStatus();
        }};
  }

  absl::StatusOr<std::vector<float>> ReadRowScales(const TensorWindow& window,
                                                   const MatrixShape& shape,
                                                   const StoredTensor& scales, int64_t row) const {
    const bool powers = scales.type == "F8_E8M0";
    const size_t size = powers ? 1 : SizeOf(FloatType(scales.type));
    std::vector<std::byte> stored(size * Blocks(window.extents[1], quantization_.block_columns));
    RETURN_IF_ERROR(scales.Read(row / quantization_.block_rows * stored.size(), stored));
    std::vector<float> values(shape.scales_per_row());
    for (size_t i = 0; i < values.size(); ++i) {
      const std::byte* from = &stored[i * size];
      values[i] = powers ? PowerOfTwoValue(*from) : LoadValue(FloatType(scales.type), from);
      if (std::abs(values[i]) < kFloat8ScaleBound) continue;
      return Refuse(ScaleName(window), " holds ", values[i], "; a scale must be below ",
                    kFloat8ScaleBound);
    }
    return values;
  }

  absl::StatusOr<StoredRows> OpenFloat4(const TensorWindow& window, const std::string& codes_name,
                                        const std::string& scales_name) const {
    ASSIGN_OR_RETURN(const MatrixShape shape, quantization_.ShapeOf(window, DType::kMxFloat4));
    // Each byte of the tensor stands for `columns` of the matrix.
    const auto find = [&](const std::string& name, size_t columns,
                          const Types& types) -> absl::StatusOr<Stripe> {
      Extents extents = window.extents;
      extents.back() = Blocks(extents.back(), columns);
      if (name.ends_with("_blocks")) {  // gpt-oss gives each group's codes an extent of their own.
        extents.back() /= kScaleGroup / 2;
        extents.push_back(kScaleGroup / 2);
      }
      ASSIGN_OR_RETURN(const StoredTensor* tensor, Find(name, extents, types));
      return Stripe{tensor, shape.columns / columns};
    };
    ASSIGN_OR_RETURN(const Stripe codes, find(codes_name, 2, {{"U8", 1}, {"I8", 1}}));
    ASSIGN_OR_RETURN(const Stripe scales,
                     find(scales_name, kScaleGroup, {{"U8", 1}, {"F8_E8M0", 1}}));
    const int64_t top = window.first_row;
    return StoredRows{
        shape, [=, this](int first, std::span<std::byte> out) -> absl::Status {
          RETURN_IF_ERROR(codes.Read(top + first, out, shape.row_bytes()));
          RETURN_IF_ERROR(scales.Read(top + first, out.subspan(codes.bytes), shape.row_bytes()));
          for (size_t at = codes.bytes; at < out.size(); at += shape.row_bytes()) {
            if (Contains(out.subspan(at, scales.bytes), 0xFF)) {
              return Refuse(scales_name, " is not finite");
            }
          }
          return absl::OkStatus();
        }};
  }

  std::filesystem::path folder_;
  Safetensors files_;
  Quantization quantization_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<WeightSource>> OpenCheckpoint(const std::filesystem::path& folder,
                                                             const Quantization& quantization) {
  ASSIGN_OR_RETURN(Safetensors files, Safetensors::Open(folder));
  return std::make_unique<Checkpoint>(folder, std::move(files), quantization);
}

}  // namespace tandem
