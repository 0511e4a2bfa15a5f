#include "engine/adapters/lora_adapter.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <set>

#include "absl/status/status_macros.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "engine/adapters/lora_config.h"
#include "engine/checkpoint/finite.h"
#include "engine/checkpoint/tensor_finder.h"
#include "kernels/formats/convert.h"
#include "kernels/ops/adapters.h"
#include "proto/model_files/adapter_folder.h"
#include "proto/model_files/weight_hashes.h"

namespace tandem {
namespace {

static_assert(LoraAdapter::kMaxRank == kMaxAdapterRank);

constexpr std::string_view kPeftPrefix = "base_model.model.";
constexpr std::string_view kFactorA = ".lora_A.weight";
constexpr std::string_view kFactorB = ".lora_B.weight";
constexpr int kMaxFeatures = 1 << 17;
constexpr size_t kMaxAdapterValues = size_t{1} << 30;
constexpr size_t kAdapterHashDigits = 32;

// A target such as q_proj also matches in a model's vision and audio towers, which no text reaches.
bool IsInTower(std::string_view module) {
  constexpr std::array kTowers = {".vision_tower.", ".visual.",      ".audio_tower.",
                                  ".embed_vision.", ".embed_audio.", ".multi_modal_projector."};
  const std::string dotted = absl::StrCat(".", module);
  return std::ranges::any_of(kTowers,
                             [&](const char* tower) { return absl::StrContains(dotted, tower); });
}

std::string HashValues(std::span<const float> values) {
  return Sha256({reinterpret_cast<const char*>(values.data()), values.size_bytes()});
}

std::string HashModules(std::span<const LoraModule> modules) {
  std::string text;
  for (const LoraModule& module : modules) {
    absl::StrAppend(&text, module.name, " ", module.rank, " ",
                    std::bit_cast<uint32_t>(module.scale), " ", HashValues(module.a),
                    HashValues(module.b), "\n");
  }
  return Sha256(text).substr(0, kAdapterHashDigits);
}

class LoraReader {
 public:
  LoraReader(const LoraConfig& config, TensorFinder finder)
      : config_(config), finder_(std::move(finder)) {}

  absl::StatusOr<std::vector<LoraModule>> ReadModules() {
    std::set<std::string> stems;
    for (const auto& [name, tensor] : finder_.files().tensors()) {
      std::string_view stem = name;
      if (IsInTower(stem)) continue;
      if (!absl::ConsumeSuffix(&stem, kFactorA) && !absl::ConsumeSuffix(&stem, kFactorB)) {
        return finder_.Refuse(name,
                              " is not supported: an adapter may hold only the lora_A.weight and "
                              "lora_B.weight of projections; merge this one into its base instead");
      }
      stems.emplace(stem);
    }
    std::vector<LoraModule> modules;
    for (const std::string& stem : stems) {
      ASSIGN_OR_RETURN(modules.emplace_back(), ReadModule(stem));
    }
    return modules;
  }

 private:
  absl::StatusOr<LoraModule> ReadModule(const std::string& stem) {
    LoraModule module = {.name = std::string(absl::StripPrefix(stem, kPeftPrefix))};
    if (const std::string_view key = config_.KeyThatLeavesOut(module.name); !key.empty()) {
      return finder_.Refuse(absl::StrCat(stem, kFactorA), " is of a module that ", key, " in ",
                            kAdapterConfigFile, " leaves out");
    }
    module.rank = config_.RankOf(module.name);
    module.scale = config_.ScaleOf(module.name);
    ASSIGN_OR_RETURN(module.a, ReadFactor(absl::StrCat(stem, kFactorA), module.rank, 0));
    ASSIGN_OR_RETURN(module.b, ReadFactor(absl::StrCat(stem, kFactorB), module.rank, 1));
    if (std::isfinite(module.scale)) return module;
    return finder_.Refuse(absl::StrCat(stem, kFactorA),
                          " has a scale that is not finite; see lora_alpha");
  }

  absl::StatusOr<std::vector<float>> ReadFactor(const std::string& name, int rank, int rank_axis) {
    const StoredTensor* found = finder_.files().Find(name);
    if (found == nullptr) return finder_.Refuse(name, " is missing");
    const Extents& shape = found->shape;
    const auto fits = [](int64_t extent) { return extent >= 1 && extent <= kMaxFeatures; };
    if (shape.size() != 2 || shape[rank_axis] != rank || !std::ranges::all_of(shape, fits)) {
      return finder_.Refuse(name, " has shape [", absl::StrJoin(shape, ", "), "]; ",
                            kAdapterConfigFile, " implies ",
                            rank_axis == 0 ? absl::StrCat("[", rank, ", inputs]")
                                           : absl::StrCat("[outputs, ", rank, "]"));
    }
    ASSIGN_OR_RETURN(const StoredTensor* tensor, finder_.Find(name, shape, FloatTypes()));
    values_read_ += ElementCount(shape);
    if (values_read_ > kMaxAdapterValues) {
      return finder_.Refuse(name, " takes the adapter past the limit of ", kMaxAdapterValues,
                            " values; merge it into its base instead");
    }
    std::vector<float> values(ElementCount(shape));
    RETURN_IF_ERROR(ReadWidened(*tensor, values));
    if (!AllFinite(DType::kFloat32, std::as_bytes(std::span(values)))) {
      return finder_.Refuse(name, " holds a NaN or an infinity");
    }
    return values;
  }

  absl::Status ReadWidened(const StoredTensor& tensor, std::span<float> values) {
    if (tensor.type == "F32") return tensor.Read(0, std::as_writable_bytes(values));
    halves_.resize(tensor.bytes);
    RETURN_IF_ERROR(tensor.Read(0, halves_));
    const DType type = tensor.type == "F16" ? DType::kFloat16 : DType::kBFloat16;
    for (size_t i = 0; i < values.size(); ++i) values[i] = LoadValue(type, &halves_[2 * i]);
    return absl::OkStatus();
  }

  const LoraConfig& config_;
  const TensorFinder finder_;
  size_t values_read_ = 0;
  std::vector<std::byte> halves_;
};

std::string AdapterStamp(const std::filesystem::path& folder) {
  return FileStamp(folder / kAdapterConfigFile) + FileStamp(folder / kAdapterWeightsFile);
}

absl::StatusOr<Safetensors> OpenAdapterWeights(const std::filesystem::path& folder) {
  std::error_code ignored;
  if (exists(folder / kAdapterWeightsFile, ignored)) {
    return Safetensors::OpenFile(folder / kAdapterWeightsFile);
  }
  const bool pickled = exists(folder / "adapter_model.bin", ignored);
  return absl::InvalidArgumentError(absl::StrCat(
      folder.string(), " has no ", kAdapterWeightsFile,
      pickled ? ", only a pickle; save the adapter with safe_serialization=True" : ""));
}

}  // namespace

absl::StatusOr<LoraAdapter> LoraAdapter::Read(const std::filesystem::path& folder) {
  if (!IsAdapterFolder(folder)) {
    return absl::NotFoundError(absl::StrCat(folder.string(), " is not a folder with an ",
                                            kAdapterConfigFile, ", as PEFT saves one"));
  }
  const std::string stamp = AdapterStamp(folder);
  ASSIGN_OR_RETURN(const LoraConfig config, LoraConfig::Read(folder / kAdapterConfigFile));
  ASSIGN_OR_RETURN(Safetensors files, OpenAdapterWeights(folder));
  LoraAdapter adapter;
  ASSIGN_OR_RETURN(adapter.modules, LoraReader(config, {folder, std::move(files)}).ReadModules());
  if (AdapterStamp(folder) != stamp) {
    return absl::AbortedError(absl::StrCat(
        "the files in ", folder.string(), " changed while they were read; load them once written"));
  }
  if (adapter.modules.empty()) {
    return absl::InvalidArgumentError(absl::StrCat((folder / kAdapterWeightsFile).string(),
                                                   " has no tensors for the language model"));
  }
  adapter.hash = HashModules(adapter.modules);
  return adapter;
}

int LoraAdapter::max_rank() const {
  int most = 0;
  for (const LoraModule& module : modules) most = std::max(most, module.rank);
  return most;
}

}  // namespace tandem
