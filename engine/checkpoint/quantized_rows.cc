#include "engine/checkpoint/quantized_rows.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/strip.h"
#include "engine/checkpoint/stored_scales.h"

namespace tandem {
namespace {

// Does its part of filling `out`, which is whole rows from the tensor's row `first_row` on.
using RowFiller = std::function<absl::Status(int64_t first_row, std::span<std::byte> out)>;

// Is shown one row's share of a stripe, and may change it.
using StripeVisitor = std::function<absl::Status(std::span<std::byte>)>;

bool HasByte(std::span<const std::byte> bytes, int value) {
  return std::memchr(bytes.data(), value, bytes.size()) != nullptr;
}

// Finds and checks the tensors of one matrix, and lists the work of reading its rows.
class RowOpener {
 public:
  RowOpener(const TensorFinder& finder, const QuantScheme& scheme, const TensorWindow& window)
      : finder_(finder), scheme_(scheme), window_(window), name_(window.name) {}

  absl::StatusOr<StoredRows> Open() {
    using enum QuantScheme::Packing;
    ASSIGN_OR_RETURN(shape_, scheme_.ShapeOf(window_));
    if (scheme_.packing == kMxFloat4) {
      RETURN_IF_ERROR(OpenMxFloat4());
    } else if (scheme_.packing == kNvFloat4) {
      RETURN_IF_ERROR(OpenNvFloat4());
    } else {
      RETURN_IF_ERROR(scheme_.packing == kFloat8 ? OpenFloat8() : OpenIntegers());
    }
    const auto read = [fillers = std::move(fillers_), top = window_.first_row](
                          int first, std::span<std::byte> out) -> absl::Status {
      for (const RowFiller& fill : fillers) RETURN_IF_ERROR(fill(top + first, out));
      return absl::OkStatus();
    };
    return StoredRows{shape_, read};
  }

 private:
  int64_t rows() const { return window_.extents[0]; }
  int64_t columns() const { return window_.columns.count; }

  // The window's extents, with these in place of its columns.
  Extents WithColumns(const Extents& last) const {
    Extents extents(window_.extents.begin(), window_.extents.end() - 1);
    extents.insert(extents.end(), last.begin(), last.end());
    return extents;
  }

  // compressed-tensors renames codes that are narrower than their tensor's type.
  std::string CodesName() const {
    return finder_.Has(name_ + "_packed") ? name_ + "_packed" : name_;
  }

  // DeepSeek V4 has the first of these names.
  std::string ScalesName(const char* usual_suffix) const {
    const std::string beside = absl::StrCat(absl::StripSuffix(name_, "weight"), "scale");
    for (const std::string& name : {beside, name_ + "_scale_inv", name_ + "_scale"}) {
      if (finder_.Has(name)) return name;
    }
    return name_ + usual_suffix;
  }

  StripeVisitor Forbid(const std::string& name, const std::vector<int>& bytes,
                       const char* reason) const {
    return [=, &finder = finder_](std::span<std::byte> stripe) {
      const auto present = [&](int byte) { return HasByte(stripe, byte); };
      return std::ranges::any_of(bytes, present) ? finder.Refuse(name, reason) : absl::OkStatus();
    };
  }
  StripeVisitor ForbidFloat8Nan(const std::string& name) const {
    return Forbid(name, {0x7F, 0xFF}, " holds NaN");
  }

  // A stripe is a tensor with a row for each of the matrix's, which is copied to `start` there.
  // `last` are its extents in place of the columns.
  absl::Status AddStripe(const std::string& name, const Extents& last, const StoredTypes& types,
                         size_t start, const StripeVisitor& visit = nullptr) {
    ASSIGN_OR_RETURN(const StoredTensor* tensor, finder_.Find(name, WithColumns(last), types));
    const size_t bytes = ElementCount(last) * types[0].second;
    const size_t stride = shape_.row_bytes();
    fillers_.emplace_back([=](int64_t first_row, std::span<std::byte> out) -> absl::Status {
      const size_t count = out.size() / stride;
      std::vector<std::byte> stored(count * bytes);
      RETURN_IF_ERROR(tensor->Read(first_row * bytes, stored));
      for (size_t row = 0; row < count; ++row) {
        const std::span<std::byte> stripe = out.subspan(row * stride + start, bytes);
        std::memcpy(stripe.data(), &stored[row * bytes], bytes);
        if (visit) {
          RETURN_IF_ERROR(visit(stripe));
        }
      }
      return absl::OkStatus();
    });
    return absl::OkStatus();
  }

  // For a tensor whose rows each serve `each` rows of the matrix, or all of them if that is 0. It
  // calls write(the matrix's row number, the stored row that serves it, the row to fill).
  template <class Write>
  void AddGrid(const StoredTensor* tensor, int each, const Write& write) {
    const size_t bytes = tensor->bytes / GroupCount(rows(), each);
    const size_t stride = shape_.row_bytes();
    fillers_.emplace_back([=](int64_t first_row, std::span<std::byte> out) -> absl::Status {
      const auto serving = [&](int64_t row) { return each == 0 ? 0 : row / each; };
      const int64_t end_row = first_row + out.size() / stride;
      std::vector<std::byte> stored((serving(end_row - 1) + 1 - serving(first_row)) * bytes);
      RETURN_IF_ERROR(tensor->Read(serving(first_row) * bytes, stored));
      for (int64_t row = first_row; row < end_row; ++row) {
        RETURN_IF_ERROR(write(row, &stored[(serving(row) - serving(first_row)) * bytes],
                              &out[(row - first_row) * stride]));
      }
      return absl::OkStatus();
    });
  }

  // This settles the shape's type of scale, so it comes before the other parts.
  absl::Status AddScales(const StoredTypes& types) {
    StoredScales scales = {&finder_, ScalesName(scheme_.scale_suffix)};
    const Extents groups = {GroupCount(rows(), scheme_.group_rows),
                            GroupCount(columns(), scheme_.group_columns)};
    ASSIGN_OR_RETURN(scales.tensor, finder_.Find(scales.name, groups, types));
    ASSIGN_OR_RETURN(shape_, scheme_.ShapeOf(window_, ScaleTypeOf(*scales.tensor)));
    AddGrid(scales.tensor, scheme_.group_rows,
            [scales, scheme = scheme_, shape = shape_](int64_t /*number*/, const std::byte* stored,
                                                       std::byte* row) {
              return scales.Write(scheme, shape, stored, row);
            });
    return absl::OkStatus();
  }

  absl::Status OpenFloat8() {
    RETURN_IF_ERROR(AddStripe(name_, {columns()}, {{"F8_E4M3", 1}}, 0, ForbidFloat8Nan(name_)));
    StoredTypes types = FloatTypes();
    types.emplace_back("F8_E8M0", 1);
    return AddScales(types);
  }

  absl::Status OpenMxFloat4() {
    const bool in_blocks = finder_.Has(name_ + "_blocks");  // As gpt-oss has them.
    const int64_t groups = columns() / kScaleGroup;
    RETURN_IF_ERROR(AddStripe(in_blocks ? name_ + "_blocks" : CodesName(),
                              in_blocks ? Extents{groups, kScaleGroup / 2} : Extents{columns() / 2},
                              {{"U8", 1}, {"I8", 1}}, 0));
    const std::string scales = in_blocks ? name_ + "_scales" : ScalesName("_scale");
    return AddStripe(scales, {groups}, {{"U8", 1}, {"F8_E8M0", 1}}, shape_.value_bytes(),
                     Forbid(scales, {0xFF}, " is not finite"));
  }

  absl::Status OpenNvFloat4() {
    RETURN_IF_ERROR(AddStripe(CodesName(), {columns() / 2}, {{"U8", 1}, {"I8", 1}}, 0,
                              [](std::span<std::byte> codes) {
                                ReorderPackedCodes(4, codes);
                                return absl::OkStatus();
                              }));
    RETURN_IF_ERROR(AddStripe(name_ + "_scale", {columns() / shape_.scale_columns},
                              {{"F8_E4M3", 1}}, shape_.value_bytes(),
                              ForbidFloat8Nan(name_ + "_scale")));
    // compressed-tensors divides by its tensor's scale, and ModelOpt multiplies.
    const bool divides = CodesName() != name_;
    const std::string name = name_ + (divides ? "_global_scale" : "_scale_2");
    ASSIGN_OR_RETURN(const StoredTensor* tensor, finder_.Find(name, {}, FloatTypes()));
    const ScaleType type = ScaleTypeOf(*tensor);
    const size_t start = shape_.factor_start(kBlockScale);
    AddGrid(tensor, /*each=*/0,
            [=, &finder = finder_](int64_t /*number*/, const std::byte* stored, std::byte* row) {
              const float value = LoadScale(type, stored);
              const float scale = divides ? 1 / value : value;
              if (!std::isfinite(value) || !std::isfinite(scale)) {
                return finder.Refuse(name, " holds ", value, ", which is no scale");
              }
              StoreScale(scale / 2, ScaleType::kFloat32, row + start);  // The levels are doubled.
              return absl::OkStatus();
            });
    return absl::OkStatus();
  }

  absl::Status OpenIntegers() {
    if (finder_.Has(name_ + "_g_idx")) {
      return finder_.Refuse(name_ + "_g_idx", " reorders the groups, which is not supported");
    }
    // Early symmetric checkpoints have this tensor too, but as bytes that are all 0.
    const StoredTensor* zeros = finder_.files().Find(name_ + "_zero_point");
    if (zeros != nullptr && zeros->type == "I32" && !scheme_.has_zero_points) {
      return finder_.Refuse(name_ + "_zero_point",
                            " is stored; config.json implies symmetric codes");
    }
    RETURN_IF_ERROR(AddScales(FloatTypes()));
    if (scheme_.packing == QuantScheme::Packing::kInt8) {
      return AddStripe(name_, {columns()}, {{"I8", 1}}, 0);
    }
    RETURN_IF_ERROR(AddStripe(name_ + "_packed", {columns() * scheme_.bits / 32}, {{"I32", 4}}, 0,
                              [bits = scheme_.bits](std::span<std::byte> codes) {
                                ReorderPackedCodes(bits, codes);
                                return absl::OkStatus();
                              }));
    return scheme_.has_zero_points ? AddZeroPoints() : absl::OkStatus();
  }

  // A word holds one group's zero points for eight rows.
  absl::Status AddZeroPoints() {
    const Extents words = {GroupCount(rows(), 8), GroupCount(columns(), scheme_.group_columns)};
    ASSIGN_OR_RETURN(const StoredTensor* tensor,
                     finder_.Find(name_ + "_zero_point", words, {{"I32", 4}}));
    AddGrid(tensor, /*each=*/8,
            [scheme = scheme_, shape = shape_](int64_t number, const std::byte* stored,
                                               std::byte* row) {
              const auto zero_of = [&](int group) {
                return std::to_integer<int>(stored[4 * group + number % 8 / 2]) >> number % 2 * 4 &
                       15;
              };
              WriteZeroPoints(scheme, shape, zero_of, row);
              return absl::OkStatus();
            });
    return absl::OkStatus();
  }

  const TensorFinder& finder_;
  const QuantScheme& scheme_;
  const TensorWindow& window_;
  const std::string& name_;
  MatrixShape shape_;
  std::vector<RowFiller> fillers_;
};

}  // namespace

std::optional<QuantScheme::Packing> PackingByRows(const TensorFinder& finder,
                                                  const TensorWindow& window) {
  using enum QuantScheme::Packing;
  const std::string& name = window.name;
  if (window.extents.size() >= 2 && finder.Has(name + "_blocks")) return kMxFloat4;
  if (window.extents.size() != 2) return std::nullopt;
  const StoredTensor* packed = finder.files().Find(name + "_packed");
  const StoredTensor* codes = packed != nullptr ? packed : finder.files().Find(name);
  if (codes == nullptr) return std::nullopt;
  if (packed != nullptr && codes->type == "I32") return kPackedInts;
  if (codes->type == "F8_E4M3") return kFloat8;
  if (packed == nullptr && codes->type != "I8" && codes->type != "U8") return std::nullopt;
  if (packed == nullptr && SameShape(codes->shape, window.extents)) return kInt8;
  const StoredTensor* scales = finder.files().Find(name + "_scale");
  return scales != nullptr && scales->type == "F8_E4M3" ? kNvFloat4 : kMxFloat4;
}

absl::StatusOr<StoredRows> OpenQuantizedRows(const TensorFinder& finder, const QuantScheme& scheme,
                                             const TensorWindow& window) {
  return RowOpener(finder, scheme, window).Open();
}

}  // namespace tandem
