#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "router/cluster/replica.h"
#include "tandem/v1/inference.pb.h"

namespace tandem {

// While a request holds one, the replicas keep its files loaded.
using SharedVersion = std::shared_ptr<const v1::ModelVersion>;

// Which weights and adapters a router serves. It keeps the latest catalog that it has made or that
// a replica has sent, and tells every replica what to hold. One thread at a time.
//
//   router A  -- Wanted{catalog 7} -->  worker  -- Holdings{catalog 7} -->  router B
//   router A  <-- Holdings{settled 7} --  worker  <-- Wanted{catalog 7} --  router B
class Versions {
 public:
  // `replicas` must outlive it.
  Versions(std::list<Replica>& replicas, std::string model_name)
      : replicas_(replicas), model_name_(std::move(model_name)) {}

  const v1::Catalog& catalog() const { return catalog_; }
  const std::list<Replica>& replicas() const { return replicas_; }
  const std::string& model_name() const { return model_name_; }
  // By name: the catalog's, and the workers' --lora-modules.
  const std::map<std::string, SharedVersion>& adapters() const { return adapters_; }
  bool IsStartAdapter(const std::string& name) const { return start_adapters_.contains(name); }

  // Makes `catalog` the next revision.
  void Publish(v1::Catalog catalog);
  // Has the replicas load an adapter, or check weights, which no request can use yet.
  void TryAdapter(const v1::ModelVersion& version);
  void TryWeights(const v1::ModelVersion& version);
  void EndTrial(uint64_t id);

  // Follows what the replicas have said, and sets their `lag`. To be called after any of the above,
  // and whenever a replica changes or is lost.
  void FollowReplicas();
  // Sends the replicas what has changed. `has_calls` is whether the router has any request.
  void TellReplicas(bool has_calls);

  // The adapter that a request names, by its `model` or else by its `fingerprint`. Null is the
  // base.
  absl::StatusOr<SharedVersion> FindAdapter(const std::string& model,
                                            std::string_view fingerprint) const;
  // For a request that begins on `replica`, which has no lag.
  SharedVersion UseWeights(const Replica& replica);
  // Whether requests that have not begun must wait.
  bool holds_new_requests() const;
  // Whether these weights have been replaced on every replica.
  bool IsGone(const v1::ModelVersion& weights) const;
  void Describe(v1::GetModelResponse& model) const;
  // In Prometheus's text format.
  std::string Metrics() const;

 private:
  void Adopt(v1::Catalog catalog);
  void LearnStartAdapters();
  void ListAdapters();
  // Makes the catalog's next weights its weights, or gives them up, once the replicas have said.
  void ConcludeUpdate();
  std::string LagOf(const Replica& replica) const;
  void RetireWeights();
  v1::Wanted Wishes() const;

  std::list<Replica>& replicas_;
  const std::string model_name_;
  v1::Catalog catalog_;
  std::map<std::string, std::string> start_adapters_;  // Their hashes, by name.
  std::map<std::string, SharedVersion> adapters_;
  SharedVersion weights_;  // What new requests share. Null until the first of them.
  // No new request gets these, and the replicas keep each until its last request has ended.
  std::vector<std::weak_ptr<const v1::ModelVersion>> retired_adapters_;
  std::vector<std::weak_ptr<const v1::ModelVersion>> retired_weights_;
  std::map<uint64_t, v1::ModelVersion> tried_adapters_;
  std::map<uint64_t, v1::ModelVersion> tried_weights_;
  bool busy_ = false;
  uint32_t max_adapter_rank_ = 0;
  uint64_t wishes_serial_ = 1;  // It rises with every change to Wishes.
};

}  // namespace tandem
