#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/checkpoint/config.h"
#include "engine/checkpoint/module_names.h"
#include "engine/checkpoint/weight_source.h"

namespace tandem {

// How a safetensors checkpoint stores one quantised matrix. docs/weights.md names the tensors.
struct QuantScheme {
  enum class Packing {
    kFloat8,
    kMxFloat4,
    kNvFloat4,
    kInt8,        // A signed byte for each weight.
    kPackedInts,  // Words of unsigned codes, row by row.
    kAwq,
    kGptq,
  };

  // The shape that holds `window` in memory, given the type of its stored scales.
  absl::StatusOr<MatrixShape> ShapeOf(const TensorWindow& window,
                                      ScaleType scale_type = ScaleType::kFloat16) const;

  Packing packing = Packing::kFloat8;
  int bits = 8;
  int group_rows = 1;     // One scale covers group_rows x group_columns,
  int group_columns = 0;  // where 0 means all.
  bool has_zero_points = false;
  bool zeros_less_one = false;          // GPTQ's first format stores each zero point so.
  const char* scale_suffix = "_scale";  // After the weight's name, unless another is present.
};

// What config.json and hf_quant_config.json say of quantised matrices.
struct Quantization {
  struct Rule {
    QuantScheme scheme;
    ModuleNames targets;
    bool targets_linears = false;  // Also every linear layer that releases do quantise.
    ModuleNames ignored;
  };

  // Refuses a scheme that is not implemented.
  static absl::StatusOr<Quantization> Read(const Config& config);

  // The scheme that the config gives a module, if any. A plan can go by nothing else.
  std::optional<QuantScheme> PlannedScheme(std::string_view module) const;
  // In a checkpoint a module's tensors decide its packing, and the config only adds the details.
  // It is unset if the config has no scheme of that packing.
  std::optional<QuantScheme> StoredScheme(std::string_view module,
                                          QuantScheme::Packing packing) const;

  std::vector<Rule> rules;  // The first that applies to a module counts.
};

// The module that a tensor of this name belongs to.
std::string_view ModuleOf(std::string_view tensor);

}  // namespace tandem
