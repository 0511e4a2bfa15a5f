#include "engine/layers/expert_matrices.h"

#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "engine/layers/gated_mlp.h"

namespace tandem {
namespace {

struct ExpertParts {
  std::vector<Part> gate_up;  // Each expert's gates, and then its values.
  std::vector<Part> down;
};

// Here and below, `share` is this rank's of an expert's width, and `features` of its outputs.
ExpertParts PartsOfEachExpert(const WeightLoader& loader, const std::string& name, int count,
                              Slice share, Slice features) {
  const MlpNames names = MlpNames::Under(loader, name + ".0");
  ExpertParts parts;
  for (int index = 0; index < count; ++index) {
    parts.gate_up.push_back({absl::StrCat(name, ".", index, names.gate, ".weight"), share});
    parts.gate_up.push_back({absl::StrCat(name, ".", index, names.up, ".weight"), share});
    parts.down.push_back({absl::StrCat(name, ".", index, names.down, ".weight"), features});
  }
  return parts;
}

ExpertParts PartsOfStacks(const WeightLoader& loader, const std::string& name,
                          const ExpertsConfig& config, Slice share, Slice features) {
  const int count = config.routing.experts;
  const int both = 2 * share.whole;
  const std::string gate_up = name + ".gate_up_proj";
  const std::string down = name + ".down_proj";
  // One of the two may be square, but not both.
  const bool transposed = !loader.Has(gate_up + "_blocks") &&
                          loader.Has(gate_up, {count, features.whole, both}) &&
                          loader.Has(down, {count, share.whole, features.whole});
  ExpertParts parts;
  for (int index = 0; index < count; ++index) {
    const Slice expert = {count, index, 1};
    for (const int half : {0, 1}) {
      Part part = {gate_up, share.Within(both, half * share.whole), expert, 1, transposed};
      if (config.interleaved_with_biases) {
        part.rows.first = 2 * share.first + half;
        part.row_step = 2;
      }
      parts.gate_up.push_back(part);
    }
    parts.down.push_back({down, features, expert, 1, transposed});
  }
  return parts;
}

// The biases of the parts' rows, all of which lie in one stack.
absl::StatusOr<Vector> LoadStackedBiases(WeightLoader& loader, const std::vector<Part>& parts) {
  const Part& any = parts.front();
  ASSIGN_OR_RETURN(const std::vector<float> stored,
                   loader.ReadFloats(any.name + "_bias", {any.stack.whole, any.rows.whole}));
  std::vector<float> own;
  for (const Part& part : parts) {
    const size_t first = static_cast<size_t>(part.stack.first) * part.rows.whole + part.rows.first;
    for (size_t row = 0; row < part.rows.count; ++row)
      own.push_back(stored[first + row * part.row_step]);
  }
  return loader.MakeVector(own);
}

}  // namespace

absl::StatusOr<ExpertMatrices> ExpertMatrices::Load(WeightLoader& loader, const Communicator& ranks,
                                                    const std::string& name,
                                                    const ExpertsConfig& config) {
  const Slice share = ranks.Cover(config.width);
  const Slice features = ranks.Cover(config.latent > 0 ? config.latent : config.hidden);
  const int count = config.routing.experts;
  const bool stacked = config.interleaved_with_biases ||
                       (!loader.Has(name + ".0") && loader.Has(name + ".gate_up_proj"));
  const ExpertParts parts = stacked ? PartsOfStacks(loader, name, config, share, features)
                                    : PartsOfEachExpert(loader, name, count, share, features);
  ExpertMatrices matrices;
  ASSIGN_OR_RETURN(
      matrices.gate_up,
      loader.LoadMatrix(parts.gate_up, features.whole,
                        {.gated = true, .activation = config.activation, .count = count}));
  ASSIGN_OR_RETURN(matrices.down, loader.LoadMatrix(parts.down, config.width, {.count = count}));
  if (config.interleaved_with_biases) {
    ASSIGN_OR_RETURN(matrices.gate_up_biases, LoadStackedBiases(loader, parts.gate_up));
    ASSIGN_OR_RETURN(matrices.down_biases, LoadStackedBiases(loader, parts.down));
  }
  return matrices;
}

}  // namespace tandem
