#include "engine/load.h"

#include <algorithm>

#include "absl/crc/crc32c.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_join.h"
#include "engine/checkpoint/checkpoint.h"
#include "engine/checkpoint/gguf_weights.h"
#include "engine/checkpoint/synthetic.h"
#include "engine/draft/dspark/dspark.h"
#include "engine/draft/mtp/mtp.h"
#include "engine/dry_run.h"
#include "engine/models/architecture.h"
#include "engine/numeric_class.h"
#include "engine/probe.h"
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

// The first of so many ranks, for planning. The others do not exist.
class PlannedGroup : public Communicator {
 public:
  explicit PlannedGroup(int size) : size_(size) {}
  int size() const override { return size_; }

 private:
  int size_;
};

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

// Calls `load` with a loader of the folder's weights, and adds what it loads to `totals`, and
// to `adaptable` if that is set. Returns the types of its matrices.
absl::StatusOr<std::set<DType>> ReadFolder(
    const std::filesystem::path& folder, const Config& config, Backend& backend,
    const LoadOptions& options, bool count_only, StateLayout& layout, WeightTotals& totals,
    std::vector<AdaptableProduct>* adaptable,
    absl::FunctionRef<absl::Status(const ModelSource&)> load) {
  ASSIGN_OR_RETURN(const std::unique_ptr<WeightSource> source,
                   OpenWeights(folder, config, options.synthetic_weights, count_only));
  WeightLoader loader(*source, backend,
                      {.matrix_type = options.matrix_type,
                       .count_only = count_only,
                       .on_read = options.on_read,
                       .finite_only = options.finite_only,
                       .adaptable = adaptable});
  RETURN_IF_ERROR(load({config, loader, backend, *options.ranks, layout, options.fp8_cache,
                        options.limits.context_length}));
  RETURN_IF_ERROR(source->CheckAllUsed());
  totals.parameters += loader.totals().parameters;
  totals.bytes += loader.totals().bytes;
  return loader.matrix_types();
}

absl::StatusOr<Config> ReadConfig(const std::filesystem::path& folder, const Config* given) {
  if (given != nullptr) return given->MovedTo(folder);
  return Config::Read(folder / "config.json");
}

absl::Status AddDrafter(const std::filesystem::path& folder, LoadedModel& loaded, Backend& backend,
                        const LoadOptions& options, bool count_only, StateLayout& layout) {
  ASSIGN_OR_RETURN(const Config config,
                   ReadConfig(folder, options.drafts_with_mtp ? loaded.config.get() : nullptr));
  const auto load = [&](const ModelSource& source) -> absl::Status {
    ASSIGN_OR_RETURN(loaded.drafter, options.drafts_with_mtp
                                         ? LoadMtp(source, *loaded.model, loaded.architecture)
                                         : LoadDspark(source, *loaded.model));
    loaded.sizes.draft_block = loaded.drafter->block_size();
    return absl::OkStatus();
  };
  return ReadFolder(folder, config, backend, options, count_only, layout, loaded.weights,
                    /*adaptable=*/nullptr, load)
      .status();
}

// With `count_only` it reads no values and allocates nothing.
absl::StatusOr<LoadedModel> ReadModel(const std::filesystem::path& folder, Backend& backend,
                                      const LoadOptions& options, bool count_only) {
  ASSIGN_OR_RETURN(const Config config, ReadConfig(folder, options.config.get()));
  ASSIGN_OR_RETURN(const Architecture architecture, FindArchitecture(config));
  LoadedModel loaded = {.architecture = std::string(architecture.name),
                        .capture = options.capture,
                        .config = std::make_shared<const Config>(config)};
  StateLayout layout;
  const auto load = [&](const ModelSource& source) -> absl::Status {
    RETURN_IF_ERROR(CheckIsCausal(config));
    ASSIGN_OR_RETURN(loaded.model, architecture.load(source));
    return absl::OkStatus();
  };
  ASSIGN_OR_RETURN(loaded.matrix_types,
                   ReadFolder(folder, config, backend, options, count_only, layout, loaded.weights,
                              &loaded.adaptable, load));
  if (options.has_drafter()) {
    const std::filesystem::path& drafters = options.drafts_with_mtp ? folder : options.draft;
    RETURN_IF_ERROR(AddDrafter(drafters, loaded, backend, options, count_only, layout)).SetPrepend()
        << "--draft: ";
  }
  loaded.sizes.shape = loaded.model->shape();
  layout.WriteSizes(loaded.sizes);
  ASSIGN_OR_RETURN(loaded.sizes.scratch_columns, MeasureScratch(loaded));
  return loaded;
}

}  // namespace

absl::StatusOr<LoadedModel> CountWeights(const std::filesystem::path& folder, Backend& backend,
                                         const LoadOptions& options) {
  return ReadModel(folder, backend, options, /*count_only=*/true);
}

absl::StatusOr<LoadedModel> LoadWeights(const std::filesystem::path& folder, Backend& backend,
                                        const LoadOptions& options) {
  // Refuses a drafter that does not fit before the target's weights are read.
  if (options.has_drafter()) {
    RETURN_IF_ERROR(CountWeights(folder, backend, options).status());
  }
  return ReadModel(folder, backend, options, /*count_only=*/false);
}

absl::StatusOr<LoadedEngine> LoadEngine(const std::filesystem::path& folder,
                                        const std::shared_ptr<Backend>& backend,
                                        const LoadOptions& options) {
  ASSIGN_OR_RETURN(LoadedModel weights, LoadWeights(folder, *backend, options));
  ASSIGN_OR_RETURN(const std::vector<uint64_t> capturing,
                   options.ranks->Exchange(options.capture.active() ? 1 : 0));
  if (std::ranges::max(capturing) > 0) backend->DisableGraphs();

  const auto model = std::make_shared<const LoadedModel>(std::move(weights));
  absl::crc32c_t probe{0};
  if (backend->needs_warm_up()) {
    ASSIGN_OR_RETURN(probe, ProbePrefill(backend, options.ranks, model, probe));
  }
  LoadedEngine loaded;
  ASSIGN_OR_RETURN(loaded.engine, Engine::Create(backend, options.ranks, model, options.limits));
  ASSIGN_OR_RETURN(probe, ProbeDecode(*loaded.engine, probe));
  loaded.numeric_class = NameNumericClass(*backend, model->matrix_types, options.fp8_cache, probe);
  loaded.engine->AllowReplacing(options);
  return loaded;
}

absl::StatusOr<ModelPlan> PlanModel(const std::filesystem::path& folder, Backend& backend,
                                    const LoadOptions& options, int ranks) {
  LoadOptions planned = options;
  planned.ranks = std::make_shared<PlannedGroup>(ranks);
  ASSIGN_OR_RETURN(const LoadedModel counted, CountWeights(folder, backend, planned));
  ASSIGN_OR_RETURN(std::vector<Operation> operations, ListOperations(counted));
  return ModelPlan{counted.architecture, counted.weights, counted.sizes, std::move(operations)};
}

}  // namespace tandem
