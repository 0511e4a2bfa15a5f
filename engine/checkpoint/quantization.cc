#include "engine/checkpoint/quantization.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace tandem {
namespace {

// Releases leave these as they are, whether or not their configs say so.
constexpr std::array kPartsOfPlainNames = {"embed",   "weights_proj", "compressor.",
                                           "eh_proj", "router",       "routed_expert_"};
constexpr std::array kEndsOfPlainNames = {"head", ".gate", "_gate"};

bool IsUsuallyPlain(std::string_view module) {
  const auto has = [&](const char* part) { return absl::StrContains(module, part); };
  const auto ends = [&](const char* end) { return module.ends_with(end); };
  return std::ranges::any_of(kPartsOfPlainNames, has) ||
         std::ranges::any_of(kEndsOfPlainNames, ends);
}

bool RuleApplies(const Quantization::Rule& rule, std::string_view module) {
  const bool targeted =
      (rule.targets_linears && !IsUsuallyPlain(module)) || rule.targets.Contains(module);
  return targeted && !rule.ignored.Contains(module);
}

}  // namespace

absl::StatusOr<MatrixShape> QuantScheme::ShapeOf(const TensorWindow& window,
                                                 ScaleType scale_type) const {
  MatrixShape shape = {.rows = window.rows, .columns = window.columns.count};
  int multiple = 1;  // Of the columns.
  if (packing == Packing::kFloat8) {
    shape.type = DType::kFloat8;
    const int whole_row = (shape.columns + kScaleGroup - 1) / kScaleGroup * kScaleGroup;
    shape.scale_columns = group_columns > 0 ? group_columns : whole_row;
  } else if (packing == Packing::kMxFloat4 || packing == Packing::kNvFloat4) {
    shape.type = packing == Packing::kMxFloat4 ? DType::kMxFloat4 : DType::kNvFloat4;
    multiple = shape.scale_columns = TraitsOf(shape.type).least_group;
  } else {
    shape.type = bits == 8 ? DType::kInt8 : (has_zero_points ? DType::kInt4Zero : DType::kInt4);
    shape.scale_columns = std::gcd(group_columns, kBlockColumns);  // Longer groups repeat a scale.
    shape.scale_type = scale_type;
    if (packing != Packing::kInt8) multiple = 32 / bits;
  }
  if (shape.columns % multiple == 0) return shape;
  return absl::InvalidArgumentError(absl::StrCat("tensor ", window.name, " has ", shape.columns,
                                                 " columns; ", NameOf(shape.type),
                                                 " needs a multiple of ", multiple));
}

std::optional<QuantScheme> Quantization::PlannedScheme(std::string_view module) const {
  for (const Rule& rule : rules) {
    if (RuleApplies(rule, module)) return rule.scheme;
  }
  return std::nullopt;
}

std::optional<QuantScheme> Quantization::StoredScheme(std::string_view module,
                                                      QuantScheme::Packing packing) const {
  std::optional<QuantScheme> first;
  for (const Rule& rule : rules) {
    if (rule.scheme.packing != packing) continue;
    if (RuleApplies(rule, module)) return rule.scheme;
    if (!first) first = rule.scheme;
  }
  return first;
}

std::string_view ModuleOf(std::string_view tensor) { return absl::StripSuffix(tensor, ".weight"); }

}  // namespace tandem
