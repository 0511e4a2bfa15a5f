// Reads each tool's way of describing its quantisation into the rules of a Quantization.

#include <algorithm>
#include <map>
#include <tuple>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "engine/checkpoint/quantization.h"

namespace tandem {
namespace {

using Packing = QuantScheme::Packing;
using QuantRule = Quantization::Rule;
using QuantRules = std::vector<QuantRule>;

constexpr QuantScheme kMxFloat4Scheme = {.packing = Packing::kMxFloat4, .bits = 4};
constexpr QuantScheme kNvFloat4Scheme = {.packing = Packing::kNvFloat4, .bits = 4};

// `entry` comes from the setting `key`.
void AddModule(const Config& config, std::string_view key, std::string_view entry,
               ModuleNames& names) {
  if (!names.Add(entry)) config.Refuse(key, absl::StrCat(entry, " is not a regular expression"));
}

ModuleNames ReadModules(const Config& config, std::string_view key) {
  ModuleNames names;
  for (const std::string& entry : config.Strings(key)) AddModule(config, key, entry, names);
  return names;
}

QuantRule ForLinears(const QuantScheme& scheme, ModuleNames ignored) {
  return {.scheme = scheme, .targets_linears = true, .ignored = std::move(ignored)};
}

QuantRule ForModule(const QuantScheme& scheme, std::string_view name, ModuleNames ignored = {}) {
  QuantRule rule = {.scheme = scheme, .ignored = std::move(ignored)};
  std::ignore = rule.targets.Add(name);
  return rule;
}

// -1 stands for the whole row.
int ReadGroupColumns(const Config& config, std::optional<int> fallback = {}) {
  const int size = config.Int("group_size", fallback, /*min=*/-1);
  if (size > 0 && size % kScaleGroup == 0) return size;
  if (size != -1) {
    config.Refuse("group_size", absl::StrCat("it must be -1 or a multiple of ", kScaleGroup));
  }
  return 0;
}

void ReadScaleBlock(const Config& config, std::string_view key, QuantScheme& scheme) {
  const std::vector<int> block = config.Ints(key, 1);
  if (block.size() != 2 || block[1] % kScaleGroup != 0) {
    return config.Refuse(key, absl::StrCat("it must be [rows, a multiple of ", kScaleGroup, "]"));
  }
  scheme.group_rows = block[0];
  scheme.group_columns = block[1];
}

void ReadFloat8(const Config& model, const Config& config, QuantRules& rules) {
  const std::string format = config.String("fmt", "e4m3");
  if (format != "e4m3" && format != "float8_e4m3fn") config.Refuse("fmt", "only e4m3 is supported");
  QuantScheme scheme = {.group_rows = 0};
  if (config.Has("weight_block_size")) {
    ReadScaleBlock(config, "weight_block_size", scheme);
    scheme.scale_suffix = "_scale_inv";
  }
  const bool usually_float4 = model.String("model_type", "") == "deepseek_v4";
  if (model.String("expert_dtype", usually_float4 ? "fp4" : "") == "fp4") {
    rules.push_back(ForModule(kMxFloat4Scheme, "experts"));
  }
  const std::string_view plain = config.Spelling({"modules_to_not_convert", "ignored_layers"});
  rules.push_back(ForLinears(scheme, ReadModules(config, plain)));
}

// A group of a mixed checkpoint need not name its format.
std::string ImpliedFormat(const Config& group) {
  const Config weights = group.Child("weights");
  const bool bytes = weights.Int("num_bits", 8) == 8;
  if (weights.String("type", "int") == "int") {
    return bytes && group.Has("input_activations") ? "int-quantized" : "pack-quantized";
  }
  if (bytes) return "float-quantized";
  return weights.Int("group_size", 16) == 32 ? "mxfp4-pack-quantized" : "nvfp4-pack-quantized";
}

void ReadStrategy(const Config& weights, QuantScheme& scheme) {
  const std::string strategy =
      weights.String("strategy", weights.Has("group_size") ? "group" : "tensor");
  if (strategy == "tensor") {
    scheme.group_rows = 0;
  } else if (strategy == "group") {
    scheme.group_columns = ReadGroupColumns(weights);
  } else if (strategy == "block") {
    ReadScaleBlock(weights, "block_structure", scheme);
  } else if (strategy != "channel") {
    weights.Refuse("strategy", "tensor, channel, group and block are supported");
  }
}

// The settings of one of compressed-tensors' config_groups.
QuantScheme ReadCompressedGroup(const Config& config, const Config& group) {
  const Config weights = group.Child("weights");
  const Config& names_format = group.Has("format") ? group : config;
  std::string format = names_format.String("format", "");
  if (format == "mixed-precision") format = ImpliedFormat(group);
  const std::string type = weights.String("type", "int");
  if (format == "naive-quantized") format = type + "-quantized";

  QuantScheme scheme;
  if (format == "nvfp4-pack-quantized" || format == "mxfp4-pack-quantized") {
    const bool nvidia = format.starts_with("nv");
    scheme = nvidia ? kNvFloat4Scheme : kMxFloat4Scheme;
    if (const int size = nvidia ? 16 : 32; weights.Int("group_size", size) != size) {
      weights.Refuse("group_size", absl::StrCat(format, " needs ", size));
    }
  } else if (format == "pack-quantized") {
    scheme = {.packing = Packing::kPackedInts, .bits = weights.Int("num_bits", 8) == 8 ? 8 : 4};
    ReadStrategy(weights, scheme);
  } else if (format == "int-quantized" || format == "float-quantized") {
    scheme.packing = format == "int-quantized" ? Packing::kInt8 : Packing::kFloat8;
    ReadStrategy(weights, scheme);
  } else {
    names_format.Refuse("format",
                        "pack-quantized, int-quantized, float-quantized, nvfp4-pack-quantized and "
                        "mxfp4-pack-quantized are supported");
  }

  const bool packed = scheme.packing == Packing::kPackedInts;
  const char* needed_type = packed || scheme.packing == Packing::kInt8 ? "int" : "float";
  if (type != needed_type) weights.Refuse("type", absl::StrCat(format, " needs ", needed_type));
  if (weights.Int("num_bits", 8) != scheme.bits) {
    weights.Refuse("num_bits",
                   absl::StrCat(format, " is supported with ", packed ? "8 or " : "", scheme.bits));
  }
  scheme.has_zero_points = !weights.Bool("symmetric", true);
  if (scheme.has_zero_points && !(packed && scheme.bits == 4 && scheme.group_rows == 1)) {
    weights.Refuse("symmetric", "only 4-bit integers by group or channel may have zero points");
  }
  const std::string order = weights.IsString("actorder")      ? weights.String("actorder", "")
                            : weights.Bool("actorder", false) ? "group"
                                                              : "weight";
  if (order != "weight" && order != "static") {
    weights.Refuse("actorder", "reordered groups are not supported");
  }
  return scheme;
}

void ReadCompressedTensors(const Config& config, QuantRules& rules) {
  const Config sparsity = config.Child("sparsity_config");
  if (sparsity.String("format", "dense") != "dense") {
    sparsity.Refuse("format", "sparse storage is not supported");
  }
  const ModuleNames ignored = ReadModules(config, "ignore");
  if (config.IsEmpty("config_groups")) {
    if (config.String("format", "") == "mxfp4-pack-quantized") {
      rules.push_back(ForModule(kMxFloat4Scheme, "experts", ignored));
    } else if (!config.Has("kv_cache_scheme")) {
      config.Refuse("config_groups", "it must say how the weights are quantised");
    }
    return;
  }
  QuantRules for_all_linears;  // A group that names a module comes before one that names its class.
  const Config groups = config.Child("config_groups");
  for (const std::string& name : groups.Keys()) {
    const Config group = groups.Child(name);
    if (!group.Has("weights")) continue;  // It concerns only activations, or the cache.
    const QuantScheme scheme = ReadCompressedGroup(config, group);
    rules.push_back(
        {.scheme = scheme, .targets = ReadModules(group, "targets"), .ignored = ignored});
    if (rules.back().targets.Contains("Linear"))
      for_all_linears.push_back(ForLinears(scheme, ignored));
  }
  rules.insert(rules.end(), for_all_linears.begin(), for_all_linears.end());
}

QuantScheme ReadModelOptAlgorithm(const Config& config) {
  const std::string algorithm = config.String("quant_algo", "");
  if (algorithm == "FP8") return {.group_rows = 0};
  if (algorithm == "FP8_PER_CHANNEL_PER_TOKEN") return {.group_rows = 1};
  if (algorithm != "NVFP4" && algorithm != "W4A16_NVFP4") {
    config.Refuse("quant_algo",
                  "FP8, FP8_PER_CHANNEL_PER_TOKEN, NVFP4, W4A16_NVFP4 and a MIXED_PRECISION of "
                  "those are supported");
  }
  if (config.Int("group_size", 16) != 16) config.Refuse("group_size", "NVFP4 needs 16");
  return kNvFloat4Scheme;
}

bool DescribesModelOpt(const Config& config) {
  return config.Has("quant_algo") || !config.IsEmpty("quantized_layers");
}

void ReadModelOpt(const Config& config, QuantRules& rules) {
  if (config.String("quant_algo", "MIXED_PRECISION") != "MIXED_PRECISION") {
    const std::string_view plain = config.Spelling({"exclude_modules", "ignore"});
    return rules.push_back(ForLinears(ReadModelOptAlgorithm(config), ReadModules(config, plain)));
  }
  if (config.IsEmpty("quantized_layers")) {
    config.Refuse("quantized_layers", "MIXED_PRECISION needs each module's quant_algo");
  }
  const Config layers = config.Child("quantized_layers");
  std::map<std::string, QuantRule> by_algorithm;
  for (const std::string& name : layers.Keys()) {
    const Config layer = layers.Child(name);
    QuantRule& rule = by_algorithm[layer.String("quant_algo", "")];
    rule.scheme = ReadModelOptAlgorithm(layer);
    AddModule(config, "quantized_layers", name, rule.targets);
  }
  for (auto& [algorithm, rule] : by_algorithm) rules.push_back(std::move(rule));
}

void ReadAwq(const Config& config, QuantRules& rules) {
  if (config.Int("bits") != 4) config.Refuse("bits", "AWQ is supported with 4");
  for (const char* key : {"version", "format"}) {
    if (absl::AsciiStrToLower(config.String(key, "gemm")) != "gemm") {
      config.Refuse(key, "only gemm is supported");
    }
  }
  if (config.String("backend", "") == "llm-awq") config.Refuse("backend", "it packs otherwise");
  if (!config.Bool("zero_point", true)) config.Refuse("zero_point", "AWQ needs zero points");
  const QuantScheme scheme = {.packing = Packing::kAwq,
                              .bits = 4,
                              .group_columns = ReadGroupColumns(config, 128),
                              .has_zero_points = true};
  rules.push_back(ForLinears(scheme, ReadModules(config, "modules_to_not_convert")));
}

// The settings that `config` lacks are those of `scheme`.
QuantScheme ReadGptqSettings(const Config& config, QuantScheme scheme) {
  scheme.bits = config.Int("bits", scheme.bits);
  if (scheme.bits != 4 && scheme.bits != 8) {
    config.Refuse("bits", "GPTQ is supported with 4 or 8");
  }
  if (config.Has("group_size")) scheme.group_columns = ReadGroupColumns(config);
  scheme.has_zero_points = !config.Bool("sym", !scheme.has_zero_points);
  if (scheme.has_zero_points && scheme.bits == 8) {
    config.Refuse("sym", "8-bit GPTQ must be symmetric");
  }
  if (config.Bool("desc_act", false) && scheme.group_columns > 0) {
    config.Refuse("desc_act", "reordered groups are not supported");
  }
  return scheme;
}

void ReadGptq(const Config& config, QuantRules& rules) {
  const std::string_view format_key = config.Spelling({"checkpoint_format", "format"});
  const std::string format = config.String(format_key, "gptq");
  if (format != "gptq" && format != "gptq_v2") {
    config.Refuse(format_key, "gptq and gptq_v2 are supported");
  }
  if (config.Bool("is_marlin_format", false)) {
    config.Refuse("is_marlin_format", "it packs otherwise");
  }
  if (config.String("pack_dtype", "int32") != "int32") {
    config.Refuse("pack_dtype", "only int32 is supported");
  }
  const QuantScheme scheme = ReadGptqSettings(config, {.packing = Packing::kGptq,
                                                       .bits = config.Int("bits"),
                                                       .group_columns = 128,
                                                       .zeros_less_one = format == "gptq"});
  // Each key is a regular expression: after "-:" of plain modules, and otherwise of modules that
  // have settings of their own.
  const Config dynamic = config.Child("dynamic");
  ModuleNames ignored = ReadModules(config, "modules_to_not_convert");
  const std::vector<std::string> keys = dynamic.Keys();
  for (const std::string& key : keys) {
    if (key.starts_with("-:")) AddModule(config, "dynamic", "re:" + key.substr(2), ignored);
  }
  for (const std::string& key : keys) {
    if (key.starts_with("-:")) continue;
    QuantRule rule = {.scheme = ReadGptqSettings(dynamic.Child(key), scheme), .ignored = ignored};
    AddModule(config, "dynamic", absl::StrCat("re:", absl::StripPrefix(key, "+:")), rule.targets);
    rules.push_back(std::move(rule));
  }
  if (config.Bool("lm_head", false)) rules.push_back(ForModule(scheme, "lm_head"));
  rules.push_back(ForLinears(scheme, ignored));
}

void ReadQuantMethod(const Config& model, const Config& config, QuantRules& rules) {
  const std::string method = config.String("quant_method", "");
  if (method == "fp8") {
    ReadFloat8(model, config, rules);
  } else if (method == "compressed-tensors") {
    ReadCompressedTensors(config, rules);
  } else if (method == "mxfp4") {
    rules.push_back(
        ForModule(kMxFloat4Scheme, "experts", ReadModules(config, "modules_to_not_convert")));
  } else if (method == "awq") {
    ReadAwq(config, rules);
  } else if (method == "gptq") {
    ReadGptq(config, rules);
  } else if (!method.empty() && !method.starts_with("modelopt")) {
    config.Refuse("quant_method",
                  "awq, compressed-tensors, fp8, gptq, modelopt and mxfp4 are supported");
  } else if (rules.empty()) {
    config.Refuse(method.empty() ? "quant_method" : "quant_algo", "it must name the scheme");
  }
  if (!config.IsEmpty("transform_config")) {
    config.Refuse("transform_config", "rotated weights are not supported");
  }
}

}  // namespace

absl::StatusOr<Quantization> Quantization::Read(const Config& config) {
  // Early compressed-tensors, and MLX.
  for (const char* key : {"compression_config", "quantization"}) {
    if (!config.IsEmpty(key)) config.Refuse(key, "only quantization_config is supported");
  }
  constexpr char kKey[] = "quantization_config";
  const Config holder = config.Has(kKey) ? config : config.Text();
  const Config scheme = holder.Child(kKey);
  ASSIGN_OR_RETURN(const Config beside, config.ReadSibling("hf_quant_config.json"));

  // ModelOpt's rules come first, since they may override those of the release that it started from.
  Quantization quantization;
  for (const Config& place :
       {scheme, scheme.Child("quantization"), beside, beside.Child("quantization")}) {
    if (quantization.rules.empty() && DescribesModelOpt(place)) {
      ReadModelOpt(place, quantization.rules);
    }
  }
  if (holder.Has(kKey)) ReadQuantMethod(config, scheme, quantization.rules);
  RETURN_IF_ERROR(beside.status());
  RETURN_IF_ERROR(config.status());
  return quantization;
}

}  // namespace tandem
