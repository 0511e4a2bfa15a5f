#include "router/dispatch/readiness.h"

#include <algorithm>

#include "absl/log/log.h"
#include "absl/strings/str_join.h"

namespace tandem {

void Readiness::Update(const std::list<Replica>& replicas, bool draining) {
  replicas_ = 0;
  architecture_.clear();
  std::set<std::string> fingerprints;
  uint32_t context_length = 0;
  for (const Replica& replica : replicas) {
    if (!replica.takes_new_work()) continue;
    ++replicas_;
    architecture_ = replica.info->architecture();
    fingerprints.insert(replica.fingerprint);
    context_length = std::max(context_length, replica.info->context_length());
  }
  LOG_IF(WARNING, fingerprints.size() > 1 && fingerprints != fingerprints_)
      << "the replicas are of " << fingerprints.size()
      << " numeric classes, and cannot take over each other's requests: "
      << absl::StrJoin(fingerprints, ", ");
  fingerprints_ = std::move(fingerprints);
  if (replicas_ > 0) context_length_ = context_length;
  if (listener_) listener_(!draining && replicas_ > 0);
}

void Readiness::Describe(v1::GetModelResponse& model) const {
  model.set_ready_replicas(replicas_);
  model.set_architecture(architecture_);
  model.mutable_fingerprints()->Add(fingerprints_.begin(), fingerprints_.end());
  model.set_context_length(context_length_);
}

}  // namespace tandem
