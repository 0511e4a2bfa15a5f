#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "engine/models/decoder_spec.h"
#include "engine/models/model.h"

namespace tandem {

// Where a checkpoint's MTP layer lies, and what it is made of.
struct MtpSpec {
  // Fails, saying why, unless the checkpoint has such a layer.
  static absl::StatusOr<MtpSpec> Read(const ModelSource& source, const Model& target,
                                      std::string_view architecture);

  // Names of modules.
  std::string embedding_norm;
  std::string hidden_norm;
  std::string projection;
  std::string output_norm;
  std::string layer_prefix;

  LayerSpec layer;
  // A round's later steps attend to just the positions that the indexer chose for its first.
  bool shares_selection = false;
};

}  // namespace tandem
