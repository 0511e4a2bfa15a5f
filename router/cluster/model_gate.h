#pragma once

#include <deque>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "proto/model_files/model_identity.h"
#include "tandem/v1/worker.pb.h"

namespace tandem {

// Admits only replicas that serve one and the same model. Whatever part of that model's identity it
// is not given, it takes from the first replica that it admits. One thread at a time.
class ModelGate {
 public:
  // Any part of `known` may be empty. `way_out` is advice, appended to a refusal of other weights.
  ModelGate(ModelIdentity known, std::string way_out)
      : model_(std::move(known)), way_out_(std::move(way_out)) {}

  // Fails, saying what differs, if the replica serves another model.
  absl::Status Admit(const v1::ReplicaInfo& replica);
  // The weights of the latest updates count as the model's too.
  void NoteUpdate(const std::string& weights_hash);

 private:
  absl::Status CheckSettings(const v1::ReplicaInfo& replica) const;
  absl::Status CheckWeights(const v1::ReplicaInfo& replica) const;

  ModelIdentity model_;
  std::deque<std::string> updates_;
  const std::string way_out_;
};

}  // namespace tandem
