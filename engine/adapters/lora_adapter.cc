#include "engine/adapters/lora_adapter.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <boost/hash2/xxhash.hpp>
#include <cmath>
#include <set>
#include <thread>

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
constexpr unsigned kMostAdapterReaders = 4;

// A target such as q_proj also matches in a model's vision and audio towers, which no text reaches.
bool IsInTower(std::string_view module) {
  constexpr std::array kTowers = {".vision_tower.", ".visual.",      ".audio_tower.",
                                  ".embed_vision.", ".embed_audio.", ".multi_modal_projector."};
  const std::string dotted = absl::StrCat(".", module);
  return std::ranges::any_of(kTowers,
                             [&](const char* tower) { return absl::StrContains(dotted, tower); });
}

// A line for the adapter's hash. Like a model's, that catches accidents, not forgery.
std::string DescribeModule(const LoraModule& module) {
  boost::hash2::xxhash_64 values;
  for (const std::span factor : {std::span(module.a), std::span(module.b)}) {
    values.update(factor.data(), factor.size_bytes());
  }
  return absl::StrCat(module.name, " ", module.rank, " ", module.inputs(), " ",
                      std::bit_cast<uint32_t>(module.scale), " ", values.result(), "\n");
}

class LoraReader {
 public:
  LoraReader(const LoraConfig& config, TensorFinder finder)
      : config_(config), finder_(std::move(finder)) {}

  // Reads several modules at a time, since a trainer waits for it after every step.
  absl::StatusOr<LoraAdapter> Read() const {
    ASSIGN_OR_RETURN(const std::vector<std::string> stems, ListStems());
    std::vector<absl::StatusOr<LoraModule>> modules(stems.size());
    std::vector<std::string> lines(stems.size());
    std::atomic<size_t> next = 0;
    const auto read_some = [&] {
      for (size_t i = next++; i < stems.size(); i = next++) {
        modules[i] = ReadModule(stems[i]);
        if (modules[i].ok()) lines[i] = DescribeModule(*modules[i]);
      }
    };
    {
      const unsigned threads = std::min(std::thread::hardware_concurrency(), kMostAdapterReaders);
      std::vector<std::jthread> helpers;
      while (helpers.size() + 1 < threads) helpers.emplace_back(read_some);
      read_some();
    }
    LoraAdapter adapter = {.hash = Sha256(absl::StrJoin(lines, "")).substr(0, kAdapterHashDigits)};
    for (absl::StatusOr<LoraModule>& module : modules) {
      ASSIGN_OR_RETURN(adapter.modules.emplace_back(), std::move(module));
    }
    return adapter;
  }

 private:
  // The tensors' names less kFactorA or kFactorB, in order and each once.
  absl::StatusOr<std::vector<std::string>> ListStems() const {
    std::set<std::string> stems;
    size_t values = 0;
    for (const auto& [name, tensor] : finder_.files().tensors()) {
      std::string_view stem = name;
      if (IsInTower(stem)) continue;
      if (!absl::ConsumeSuffix(&stem, kFactorA) && !absl::ConsumeSuffix(&stem, kFactorB)) {
        return finder_.Refuse(name,
                              " is not supported: an adapter may hold only the lora_A.weight and "
                              "lora_B.weight of projections; merge this one into its base instead");
      }
      values += tensor.bytes / (tensor.type == "F32" ? 4 : 2);
      if (values > kMaxAdapterValues) {
        return finder_.Refuse(name, " takes the adapter past the limit of ", kMaxAdapterValues,
                              " values; merge it into its base instead");
      }
      stems.emplace(stem);
    }
    return std::vector(stems.begin(), stems.end());
  }

  absl::StatusOr<LoraModule> ReadModule(const std::string& stem) const {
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

  absl::StatusOr<std::vector<float>> ReadFactor(const std::string& name, int rank,
                                                int rank_axis) const {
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
    std::vector<float> values(ElementCount(shape));
    RETURN_IF_ERROR(ReadWidened(*tensor, values));
    if (!AllFinite(DType::kFloat32, std::as_bytes(std::span(values)))) {
      return finder_.Refuse(name, " holds a NaN or an infinity");
    }
    return values;
  }

  static absl::Status ReadWidened(const StoredTensor& tensor, std::span<float> values) {
    if (tensor.type == "F32") return tensor.Read(0, std::as_writable_bytes(values));
    std::vector<std::byte> halves(tensor.bytes);
    RETURN_IF_ERROR(tensor.Read(0, halves));
    const DType type = tensor.type == "F16" ? DType::kFloat16 : DType::kBFloat16;
    for (size_t i = 0; i < values.size(); ++i) values[i] = LoadValue(type, &halves[2 * i]);
    return absl::OkStatus();
  }

  const LoraConfig& config_;
  const TensorFinder finder_;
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
  ASSIGN_OR_RETURN(LoraAdapter adapter, LoraReader(config, {folder, std::move(files)}).Read());
  if (AdapterStamp(folder) != stamp) {
    return absl::AbortedError(absl::StrCat(
        "the files in ", folder.string(), " changed while they were read; load them once written"));
  }
  if (adapter.modules.empty()) {
    return absl::InvalidArgumentError(absl::StrCat((folder / kAdapterWeightsFile).string(),
                                                   " has no tensors for the language model"));
  }
  return adapter;
}

int LoraAdapter::max_rank() const {
  int most = 0;
  for (const LoraModule& module : modules) most = std::max(most, module.rank);
  return most;
}

}  // namespace tandem
