#include "engine/checkpoint/quantization.h"

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace tandem {
namespace {

constexpr char kKey[] = "quantization_config";

void ReadFloat8(const Config& model, const Config& scheme, Quantization& quantization) {
  if (scheme.String("fmt", "e4m3") != "e4m3") scheme.Refuse("fmt", "only e4m3 is supported");
  const std::vector<int> block = scheme.Ints("weight_block_size", 1);
  if (block.size() != 2 || block[1] % kScaleGroup != 0) {
    return scheme.Refuse("weight_block_size",
                         absl::StrCat("FP8 needs [rows, a multiple of ", kScaleGroup, " columns]"));
  }
  quantization.float8 = true;
  quantization.block_rows = block[0];
  quantization.block_columns = block[1];
  const bool usually_float4 = model.String("model_type", "") == "deepseek_v4";
  quantization.float4_experts = model.String("expert_dtype", usually_float4 ? "fp4" : "") == "fp4";
  const std::vector<std::string> plain = scheme.Strings("modules_to_not_convert");
  quantization.plain_modules = {plain.begin(), plain.end()};
}

// Other tools describe their schemes elsewhere than in quantization_config.
absl::Status RefuseOtherSchemes(const Config& config) {
  constexpr std::string_view kSupported =
      "only FP8 with block scales and MXFP4 are supported, as quantization_config describes them";
  ASSIGN_OR_RETURN(const Config model_optimizer, config.ReadSibling("hf_quant_config.json"));
  for (const Config& scheme : {model_optimizer, model_optimizer.Child("quantization")}) {
    for (const char* key : {"quant_algo", "kv_cache_quant_algo"}) {
      if (scheme.Has(key)) scheme.Refuse(key, kSupported);
    }
  }
  RETURN_IF_ERROR(model_optimizer.status());
  // Early compressed-tensors, and MLX.
  for (const char* key : {"compression_config", "quantization"}) {
    if (!config.IsEmpty(key)) config.Refuse(key, kSupported);
  }
  return config.status();
}

}  // namespace

absl::StatusOr<Quantization> Quantization::Read(const Config& config) {
  RETURN_IF_ERROR(RefuseOtherSchemes(config));
  Quantization quantization;
  const Config holder = config.Has(kKey) ? config : config.Text();
  if (!holder.Has(kKey)) return quantization;
  const Config scheme = holder.Child(kKey);
  const std::string method = scheme.String("quant_method", "");
  if (method == "fp8") {
    ReadFloat8(config, scheme, quantization);
  } else if (method == "mxfp4") {
    quantization.float4_experts = true;
  } else if (method != "compressed-tensors") {
    scheme.Refuse("quant_method", "fp8, mxfp4 and compressed-tensors (MXFP4) are supported");
  } else if (scheme.String("format", "") != "mxfp4-pack-quantized") {
    scheme.Refuse("format", "only mxfp4-pack-quantized is supported");
  } else {
    quantization.float4_experts = true;
  }
  if (!scheme.IsEmpty("transform_config")) {
    scheme.Refuse("transform_config", "rotated weights are not supported");
  }
  RETURN_IF_ERROR(config.status());
  return quantization;
}

absl::StatusOr<MatrixShape> Quantization::ShapeOf(const TensorWindow& window, DType type) const {
  MatrixShape shape = {.rows = window.rows, .columns = window.columns.count, .type = type};
  if (type == DType::kFloat8) shape.scale_columns = block_columns;
  if (type != DType::kMxFloat4 || shape.columns % kScaleGroup == 0) return shape;
  return absl::InvalidArgumentError(absl::StrCat("tensor ", window.name, " has ", shape.columns,
                                                 " columns; MXFP4 needs a multiple of ",
                                                 kScaleGroup));
}

}  // namespace tandem
