#include "engine/load.h"

#include <algorithm>

#include "absl/crc/crc32c.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "engine/checkpoint/checkpoint.h"
#include "engine/checkpoint/synthetic.h"
#include "engine/draft/dspark.h"
#include "engine/models/architecture.h"
#include "engine/probe.h"
#include "proto/model_files/model_identity.h"

namespace tandem {
namespace {

absl::StatusOr<Architecture> FindArchitecture(const Config& config) {
  const std::vector<std::string> names = config.Strings("architectures");
  const std::string model_type = config.String("model_type", "");
  std::vector<std::string_view> known;
  for (const auto family :
       {DenseArchitectures(), LatentArchitectures(), DeltaArchitectures(), HyperArchitectures()}) {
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

// The first rank of a group that never meets.
class ImaginedGroup : public Communicator {
 public:
  explicit ImaginedGroup(int size) : size_(size) {}
  int size() const override { return size_; }

 private:
  int size_;
};

struct OpenedModel {
  std::string architecture;
  std::unique_ptr<Model> model;
  WeightTotals weights;
  uint32_t weights_hash;
};

using LoadFrom = absl::FunctionRef<absl::StatusOr<std::unique_ptr<Model>>(const ModelSource&)>;

absl::StatusOr<OpenedModel> OpenFolder(const std::filesystem::path& folder, const Config& config,
                                       Backend& backend, const LoadOptions& options,
                                       bool count_only, LoadFrom load) {
  ASSIGN_OR_RETURN(const Quantization quantization, Quantization::Read(config));
  ASSIGN_OR_RETURN(const std::unique_ptr<WeightSource> source,
                   options.synthetic_weights ? NewSyntheticWeights(quantization)
                                             : OpenCheckpoint(folder, quantization));
  WeightLoader loader(*source, backend,
                      {.matrix_type = options.matrix_type,
                       .count_only = count_only,
                       .checksum = !options.synthetic_weights});
  ASSIGN_OR_RETURN(std::unique_ptr<Model> model, load({config, loader, backend, *options.ranks}));
  return OpenedModel{"", std::move(model), loader.totals(), loader.checksum()};
}

// The drafter stays out of the hashes, since it changes no answer.
absl::Status AddDrafter(OpenedModel& target, Backend& backend, const LoadOptions& options,
                        bool count_only) {
  ASSIGN_OR_RETURN(const Config config, Config::Read(options.draft / "config.json"));
  const auto attach = [&](const ModelSource& source) {
    return AttachDspark(std::move(target.model), source, options.capture);
  };
  ASSIGN_OR_RETURN(OpenedModel both,
                   OpenFolder(options.draft, config, backend, options, count_only, attach));
  target.model = std::move(both.model);
  target.weights.parameters += both.weights.parameters;
  target.weights.bytes += both.weights.bytes;
  return absl::OkStatus();
}

absl::StatusOr<OpenedModel> Open(const std::filesystem::path& folder, Backend& backend,
                                 const LoadOptions& options, bool count_only = false) {
  ASSIGN_OR_RETURN(const Config config, Config::Read(folder / "config.json"));
  ASSIGN_OR_RETURN(const Architecture architecture, FindArchitecture(config));
  ASSIGN_OR_RETURN(OpenedModel opened,
                   OpenFolder(folder, config, backend, options, count_only, architecture.load));
  opened.architecture = architecture.name;
  if (!options.draft.empty()) {
    RETURN_IF_ERROR(AddDrafter(opened, backend, options, count_only)).SetPrepend() << "--draft: ";
  }
  return opened;
}

}  // namespace

absl::StatusOr<LoadedEngine> LoadEngine(const std::filesystem::path& folder,
                                        const std::shared_ptr<Backend>& backend,
                                        const LoadOptions& options) {
  // Refuses a drafter that does not fit before the target's weights are read.
  if (!options.draft.empty()) {
    RETURN_IF_ERROR(Open(folder, *backend, options, /*count_only=*/true).status());
  }
  ASSIGN_OR_RETURN(OpenedModel opened, Open(folder, *backend, options));
  ASSIGN_OR_RETURN(const std::vector<uint64_t> capturing,
                   options.ranks->Exchange(options.capture.active() ? 1 : 0));
  if (std::ranges::max(capturing) > 0) backend->DisableGraphs();

  const std::shared_ptr<const Model> model = std::move(opened.model);
  // Of the config alone, without the keys that cannot change a logit.
  ASSIGN_OR_RETURN(const ModelIdentity settings, ModelIdentity::OfSynthetic(folder));
  absl::crc32c_t probe = absl::ComputeCrc32c(settings.hash());
  if (backend->needs_warm_up()) {
    ASSIGN_OR_RETURN(probe, ProbePrefill(backend, options.ranks, model, probe));
  }
  LoadedEngine loaded;
  ASSIGN_OR_RETURN(loaded.engine, NewPagedEngine(opened.architecture, backend, options.ranks, model,
                                                 options.limits));
  ASSIGN_OR_RETURN(probe, ProbeDecode(*loaded.engine, probe));
  ASSIGN_OR_RETURN(const std::vector<uint64_t> shards,
                   options.ranks->Exchange(opened.weights_hash));
  const absl::crc32c_t weights = absl::ComputeCrc32c(absl::StrJoin(shards, ","));
  loaded.numeric_class =
      absl::StrFormat("%s-tp%d-%08x%08x", backend->numeric_class(), options.ranks->size(),
                      static_cast<uint32_t>(weights), static_cast<uint32_t>(probe));
  return loaded;
}

absl::StatusOr<std::unique_ptr<Model>> LoadModel(const std::filesystem::path& folder,
                                                 Backend& backend, const LoadOptions& options) {
  ASSIGN_OR_RETURN(OpenedModel opened, Open(folder, backend, options));
  return std::move(opened.model);
}

absl::StatusOr<ModelPlan> PlanModel(const std::filesystem::path& folder, Backend& backend,
                                    const LoadOptions& options, int ranks) {
  LoadOptions imagined = options;
  imagined.ranks = std::make_shared<ImaginedGroup>(ranks);
  ASSIGN_OR_RETURN(const OpenedModel opened, Open(folder, backend, imagined, /*count_only=*/true));
  return ModelPlan{opened.architecture, opened.weights, opened.model->sizes()};
}

}  // namespace tandem
