#pragma once

#include <string>
#include <utility>

#include "absl/status/status.h"
#include "proto/model_files/model_identity.h"
#include "tandem/v1/worker.pb.h"

namespace tandem {

// Lets in the replicas of one model. What it is not told of that model it learns from the first
// replica that it lets in, and never forgets. One thread at a time.
class ModelGate {
 public:
  // Any part of `known` may be empty. `way_out` ends the refusal of other weights.
  ModelGate(ModelIdentity known, std::string way_out)
      : model_(std::move(known)), way_out_(std::move(way_out)) {}

  // Fails, saying what differs, if the replica serves another model.
  absl::Status Admit(const v1::ReplicaInfo& replica);

 private:
  absl::Status CheckSettings(const v1::ReplicaInfo& replica) const;
  absl::Status CheckWeights(const v1::ReplicaInfo& replica) const;

  ModelIdentity model_;
  const std::string way_out_;
};

}  // namespace tandem
