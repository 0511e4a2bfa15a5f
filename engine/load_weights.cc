// LoadWeights and CountWeights: from a folder to one rank's LoadedModel.

#include <algorithm>
#include <map>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_join.h"
#include "engine/checkpoint/checkpoint.h"
#include "engine/checkpoint/gguf_weights.h"
#include "engine/checkpoint/synthetic.h"
#include "engine/draft/dspark/dspark.h"
#include "engine/draft/mtp/mtp.h"
#include "engine/dry_run.h"
#include "engine/load.h"
#include "engine/models/architecture.h"
#include "engine/parallel/planned_group.h"
#include "proto/model_files/gguf/file_names.h"

namespace tandem {
namespace {

absl::StatusOr<Architecture> FindArchitecture(const Config& config) {
  const std::vector<std::string> names = config.Strings("architectures");
  const std::string model_type = config.String("model_type", "");
  std::vector<std::string_view> known;
  for (const auto family : {DenseArchitectures(), ExpertArchitectures(), GemmaArchitectures(),
                            LatentArchitectures(), DeltaArchitectures(), HyperArchitectures()}) {
    for (const Architecture& architecture : family) {
      if (names.empty() ? model_type == architecture.model_type : names[0] == architecture.name) {
        return architecture;
      }
      if (std::ranges::count(known, architecture.name) == 0) known.push_back(architecture.name);
    }
  }
  config.Refuse(names.empty() ? "model_type" : "architectures",
                "the supported architectures are " + absl::StrJoin(known, ", "));
  return config.status();
}

// transformers lets any model's config turn the causal mask off.
absl::Status CheckIsCausal(const Config& config) {
  const Config text = config.Text();
  if (!text.Bool("is_causal", true)) text.Refuse("is_causal", "only causal attention is supported");
  return text.status();
}

absl::StatusOr<std::unique_ptr<WeightSource>> OpenWeights(const std::filesystem::path& folder,
                                                          const Config& config, bool synthetic,
                                                          bool count_only) {
  // The types of a GGUF file's tensors are in its header, so a plan is made from that.
  if (IsGgufFile(folder) && (count_only || !synthetic)) {
    return OpenGgufWeights(folder, /*headers_only=*/synthetic);
  }
  ASSIGN_OR_RETURN(const Quantization quantization, Quantization::Read(config));
  if (synthetic) return NewSyntheticWeights(quantization);
  return OpenCheckpoint(folder, quantization);
}

absl::StatusOr<Config> ReadConfig(const std::filesystem::path& folder, const Config* given) {
  if (given != nullptr) return given->MovedTo(folder);
  return Config::Read(folder / "config.json");
}

// Goes once through a model and its drafter, as a rank of one of `stages`.
class ModelReader {
 public:
  // With `count_only` it reads no values and allocates nothing.
  ModelReader(Backend& backend, const LoadOptions& options, std::vector<Stage> stages,
              int own_stage, bool count_only)
      : backend_(backend),
        options_(options),
        stages_(std::move(stages)),
        own_stage_(own_stage),
        count_only_(count_only),
        layout_(stages_.size()) {}

  absl::StatusOr<LoadedModel> Read(const std::filesystem::path& folder) {
    ASSIGN_OR_RETURN(const Config config, ReadConfig(folder, options_.config.get()));
    ASSIGN_OR_RETURN(const Architecture architecture, FindArchitecture(config));
    LoadedModel loaded = {.architecture = std::string(architecture.name),
                          .capture = options_.capture,
                          .config = std::make_shared<const Config>(config)};
    const auto load = [&](ModelSource source) -> absl::Status {
      RETURN_IF_ERROR(CheckIsCausal(config));
      source.on_enter = [&](int layer) { Enter(layer, source.loader); };
      ASSIGN_OR_RETURN(loaded.model, architecture.load(source));
      loaded.matrix_types = source.loader.matrix_types();
      return absl::OkStatus();
    };
    RETURN_IF_ERROR(ReadFolder(folder, config, /*first_layer=*/0, &loaded.adaptable, load));
    if (options_.has_drafter()) {
      RETURN_IF_ERROR(AddDrafter(options_.drafts_with_mtp ? folder : options_.draft, loaded))
              .SetPrepend()
          << "--draft: ";
    }
    RETURN_IF_ERROR(AddShares(loaded));
    return loaded;
  }

  // After Read: the cuts into `count` stages, none after `last_cut`, for a cache of so many tokens.
  std::vector<Stage> BalancedStages(int count, int last_cut, uint64_t cache_tokens) const {
    std::vector<uint64_t> bytes(last_cut + 1);
    uint64_t embedding_bytes = 0;
    for (const auto& [layer, size] : by_layer_) {
      bytes[std::clamp(layer, 0, last_cut)] +=
          size.weights.bytes + size.page_bytes * cache_tokens / kPageTokens;
      if (layer == ModelSource::kEmbedding) embedding_bytes = size.weights.bytes;
    }
    return BalanceStages(bytes, embedding_bytes, count);
  }

 private:
  struct LayerSize {
    WeightTotals weights;
    size_t page_bytes = 0;
  };

  int StageOf(int layer) const {
    return std::ranges::upper_bound(stages_, layer, {}, &Stage::end_layer) - stages_.begin();
  }

  // Adds what has been loaded since the last call to the present layer.
  void Tally(WeightLoader& loader) {
    by_layer_[layer_].weights += loader.TakeTotals();
    by_layer_[layer_].page_bytes += layout_.TakePageBytes();
  }

  void Enter(int layer, WeightLoader& loader) {
    Tally(loader);
    layer_ = layer;
    layout_.EnterStage(StageOf(layer));
    loader.Hold(StageOf(layer) == own_stage_);
  }

  // Calls `load` with a loader of the folder's weights. It lists them in `adaptable` if that is
  // set.
  absl::Status ReadFolder(const std::filesystem::path& folder, const Config& config,
                          int first_layer, std::vector<AdaptableProduct>* adaptable,
                          absl::FunctionRef<absl::Status(ModelSource)> load) {
    ASSIGN_OR_RETURN(const std::unique_ptr<WeightSource> source,
                     OpenWeights(folder, config, options_.synthetic_weights, count_only_));
    WeightLoader loader(*source, backend_,
                        {.matrix_type = options_.matrix_type,
                         .count_only = count_only_,
                         .on_read = options_.on_read,
                         .finite_only = options_.finite_only,
                         .adaptable = adaptable});
    Enter(first_layer, loader);
    RETURN_IF_ERROR(load({config, loader, backend_, *options_.ranks, layout_, options_.fp8_cache,
                          options_.limits.context_length, options_.has_drafter()}));
    Tally(loader);
    return source->CheckAllUsed();
  }

  absl::Status AddDrafter(const std::filesystem::path& folder, LoadedModel& loaded) {
    ASSIGN_OR_RETURN(const Config config,
                     ReadConfig(folder, options_.drafts_with_mtp ? loaded.config.get() : nullptr));
    const auto load = [&](const ModelSource& source) -> absl::Status {
      ASSIGN_OR_RETURN(loaded.drafter, options_.drafts_with_mtp
                                           ? LoadMtp(source, *loaded.model, loaded.architecture)
                                           : LoadDspark(source, *loaded.model));
      return absl::OkStatus();
    };
    return ReadFolder(folder, config, ModelSource::kHead, /*adaptable=*/nullptr, load);
  }

  absl::Status AddShares(LoadedModel& loaded) const {
    for (ModelSizes& sizes : layout_.Sizes()) {
      sizes.shape = loaded.model->shape();
      sizes.stage = stages_[loaded.stages.size()];
      sizes.draft_block = loaded.drafter != nullptr ? loaded.drafter->block_size() : 0;
      loaded.stages.push_back({.sizes = std::move(sizes)});
    }
    for (const auto& [layer, size] : by_layer_) {
      loaded.stages[StageOf(layer)].weights += size.weights;
    }
    RETURN_IF_ERROR(CheckStages(*loaded.model));
    StageShare& own = loaded.stages[own_stage_];
    loaded.sizes = own.sizes;  // A dry run needs the shape and the cache.
    for (StageShare& share : loaded.stages) {
      RETURN_IF_ERROR(MeasureColumns(loaded, options_.ranks->size(), share.sizes));
    }
    loaded.sizes = own.sizes;
    loaded.weights = own.weights;
    return absl::OkStatus();
  }

  absl::Status CheckStages(const Model& model) const {
    if (stages_.back().first_layer <= model.last_cut()) return absl::OkStatus();
    return absl::InvalidArgumentError(absl::StrCat("a stage starts at layer ",
                                                   stages_.back().first_layer,
                                                   "; the last that may is ", model.last_cut()));
  }

  Backend& backend_;
  const LoadOptions& options_;
  const std::vector<Stage> stages_;
  const int own_stage_;
  const bool count_only_;
  StateLayout layout_;
  int layer_ = 0;  // As ModelSource::Enter names it.
  std::map<int, LayerSize> by_layer_;
};

// The cache that the stages are balanced for. Its real size follows from the cuts, and from memory
// that differs between ranks, so unless it is given this takes one context.
int ExpectedCacheTokens(const EngineLimits& limits, const ModelShape& shape) {
  constexpr int kLongestContext = 1 << 17;
  if (limits.cache_tokens > 0) return limits.cache_tokens;
  return std::min(limits.context_length > 0 ? limits.context_length : shape.context_length,
                  kLongestContext);
}

// Every rank must come to the same cuts, so each counts as the leader would.
absl::StatusOr<std::vector<Stage>> ChooseStages(const std::filesystem::path& folder,
                                                Backend& backend, LoadOptions options) {
  const int count = options.ranks->stages();
  if (!options.stages.empty()) {
    CHECK_EQ(options.stages.size(), count);
    return options.stages;
  }
  if (count == 1) return std::vector<Stage>(1);
  options.ranks = std::make_shared<PlannedGroup>(options.ranks->size(), count);
  ModelReader reader(backend, options, std::vector<Stage>(1), /*own_stage=*/0, /*count_only=*/true);
  ASSIGN_OR_RETURN(const LoadedModel whole, reader.Read(folder));
  const int most = whole.model->last_cut() + 1;
  const int cache_tokens = ExpectedCacheTokens(options.limits, whole.sizes.shape);
  if (count <= most) return reader.BalancedStages(count, most - 1, cache_tokens);
  const int layers = whole.sizes.shape.layers;
  return absl::InvalidArgumentError(
      absl::StrCat("--pipeline-parallel is ", count, "; the model's ", layers,
                   " layers make at most ", most, most == 1 ? " stage" : " stages",
                   most < layers ? ", since the last ones share their keys and values" : ""));
}

}  // namespace

absl::StatusOr<LoadedModel> CountWeights(const std::filesystem::path& folder, Backend& backend,
                                         const LoadOptions& options) {
  ASSIGN_OR_RETURN(const std::vector<Stage> stages, ChooseStages(folder, backend, options));
  return ModelReader(backend, options, stages, options.ranks->stage(), /*count_only=*/true)
      .Read(folder);
}

absl::StatusOr<LoadedModel> LoadWeights(const std::filesystem::path& folder, Backend& backend,
                                        const LoadOptions& options) {
  ASSIGN_OR_RETURN(const std::vector<Stage> stages, ChooseStages(folder, backend, options));
  const auto read = [&](bool count_only) {
    return ModelReader(backend, options, stages, options.ranks->stage(), count_only).Read(folder);
  };
  // Refuses a drafter that does not fit before the target's weights are read.
  if (options.has_drafter()) {
    RETURN_IF_ERROR(read(/*count_only=*/true).status());
  }
  return read(/*count_only=*/false);
}

}  // namespace tandem
