#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <set>
#include <string>
#include <utility>

#include "router/cluster/replica.h"
#include "tandem/v1/inference.pb.h"

namespace tandem {

// Whether a router takes requests, and what its replicas offer them. One thread at a time.
class Readiness {
 public:
  // Each Update tells `listener` whether the router takes requests. It may be null.
  void SetListener(std::function<void(bool)> listener) { listener_ = std::move(listener); }
  // To be called whenever a replica becomes ready, begins to leave or is lost.
  void Update(const std::list<Replica>& replicas, bool draining);
  // Fills in the fields that come from the replicas.
  void Describe(v1::GetModelResponse& model) const;

 private:
  std::function<void(bool)> listener_;
  // These describe the replicas that take new work.
  int replicas_ = 0;
  std::string architecture_;
  std::set<std::string> fingerprints_;
  uint32_t context_length_ = 0;  // The longest. It is kept while there is no such replica.
};

}  // namespace tandem
