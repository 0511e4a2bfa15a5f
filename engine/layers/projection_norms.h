#pragma once

#include <string>

#include "engine/layers/rms_norm.h"

namespace tandem {

// One RMS norm over all the queries of a row, and one over all its keys, as MiniMax M2 has. Ranks
// never add, so each joins the whole projection, normalises it and keeps its own heads.
class ProjectionNorms {
 public:
  // `queries` and `keys` are the columns of this rank's heads.
  static absl::StatusOr<ProjectionNorms> Load(WeightLoader& loader, const std::string& attention,
                                              Slice queries, Slice keys, float epsilon);

  // `projected` holds this rank's queries, its Cover of the keys, and its values. The result, which
  // may be the same memory, holds its queries, keys and values.
  absl::StatusOr<Tensor> operator()(Pass& pass, Tensor projected) const;

 private:
  Slice queries_;
  Slice keys_;
  RmsNorm query_norm_;
  RmsNorm key_norm_;
};

}  // namespace tandem
