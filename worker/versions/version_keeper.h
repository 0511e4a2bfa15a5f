#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "worker/scheduler/served_versions.h"
#include "worker/versions/adapter_store.h"
#include "worker/versions/version_options.h"
#include "worker/versions/weight_store.h"

namespace tandem {

// Makes a worker hold what its routers want. It keeps the latest catalog that any of them has sent,
// and passes that on to the others. For the scheduler's thread.
class VersionKeeper final : public ServedVersions {
 public:
  struct Hooks {
    // Gets the holdings whenever they change, and the ReplicaInfo if that has too.
    std::function<void(const v1::SessionResponse&)> broadcast;
    // Makes the scheduler call Poll soon. It is called from another thread.
    std::function<void()> wake;
  };

  // Loads the adapters in `options`. `engine` must outlive the result.
  static absl::StatusOr<std::unique_ptr<VersionKeeper>> Create(Engine& engine,
                                                               const ModelIdentity& identity,
                                                               v1::ReplicaInfo replica,
                                                               const VersionOptions& options);

  // Broadcasts what the worker starts with.
  void Start(Hooks hooks);

  const std::string& weights_hash() const override { return weights_.identity().weights; }
  SharedAdapter FindAdapter(const std::string& hash) const override { return adapters_.Find(hash); }
  bool paused() const override;
  void OnWanted(SessionId session, const v1::Wanted& wanted) override;
  void OnSessionEnded(SessionId session) override;
  void Poll(absl::FunctionRef<void()> finish_passes) override;
  bool MayReplaceWeights() const override;
  void ReplaceWeights() override;

 private:
  VersionKeeper(Engine& engine, const ModelIdentity& identity, v1::ReplicaInfo replica,
                const VersionOptions& options);

  // Tells the stores what all sessions together want.
  void MergeWishes();
  void Broadcast(bool with_replica);

  Hooks hooks_;
  v1::ReplicaInfo replica_;
  const UpdatesFolder updates_;
  WeightStore weights_;
  AdapterStore adapters_;
  v1::Catalog catalog_;
  std::map<SessionId, v1::Wanted> wanted_;  // Of the sessions that have sent any.
  bool wishes_changed_ = false;
};

}  // namespace tandem
