#include "worker/versions/version_keeper.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "worker/service/replica_info.h"

namespace tandem {

absl::StatusOr<std::unique_ptr<VersionKeeper>> VersionKeeper::Create(
    Engine& engine, const ModelIdentity& identity, v1::ReplicaInfo replica,
    const VersionOptions& options) {
  std::unique_ptr<VersionKeeper> keeper(
      new VersionKeeper(engine, identity, std::move(replica), options));
  for (const auto& [name, folder] : options.adapters) {
    ASSIGN_OR_RETURN((*keeper->replica_.mutable_adapters())[name],
                     keeper->adapters_.LoadForGood(folder),
                     _.SetPrepend() << "--lora-modules " << name << ": ");
  }
  return keeper;
}

VersionKeeper::VersionKeeper(Engine& engine, const ModelIdentity& identity, v1::ReplicaInfo replica,
                             const VersionOptions& options)
    : replica_(std::move(replica)),
      updates_(options.updates_dir),
      weights_(engine, updates_, options.model, identity),
      adapters_(engine, updates_) {
  replica_.set_takes_updates(!options.updates_dir.empty());
  replica_.set_max_adapter_rank(LoraAdapter::kMaxRank);
}

void VersionKeeper::Start(Hooks hooks) {
  hooks_ = std::move(hooks);
  Broadcast(/*with_replica=*/true);
}

// Sequences must be able to end on their own weights before those are replaced.
bool VersionKeeper::paused() const {
  return catalog_.pause() == v1::Catalog::PAUSE_KEEP && !weights_.Due(catalog_);
}

void VersionKeeper::OnWanted(SessionId session, const v1::Wanted& wanted) {
  if (!replica_.takes_updates()) return;
  if (wanted.catalog().revision() > catalog_.revision()) catalog_ = wanted.catalog();
  wanted_[session] = wanted;
  wishes_changed_ = true;
}

void VersionKeeper::OnSessionEnded(SessionId session) {
  wishes_changed_ |= wanted_.erase(session) > 0;
}

void VersionKeeper::Poll(absl::FunctionRef<void()> finish_passes) {
  const bool wishes_changed = std::exchange(wishes_changed_, false);
  if (wishes_changed) MergeWishes();
  const bool loaded = adapters_.Poll(hooks_.wake, finish_passes);
  if (wishes_changed || loaded) Broadcast(/*with_replica=*/false);
}

bool VersionKeeper::MayReplaceWeights() const {
  if (!weights_.Due(catalog_)) return false;
  // A router that has not seen the catalog yet may still be beginning requests.
  return std::ranges::none_of(wanted_, [&](const auto& session) {
    const v1::Wanted& wanted = session.second;
    return wanted.catalog().revision() < catalog_.revision() ||
           std::ranges::count(wanted.weights_in_use(), weights_hash()) > 0;
  });
}

void VersionKeeper::ReplaceWeights() {
  const std::optional<std::string> numeric_class = weights_.Replace(*weights_.Due(catalog_));
  if (numeric_class) {
    NameWeights(*numeric_class, weights_.identity(), replica_);
    replica_.set_first_weights_hash(weights_.first_hash());
  }
  Broadcast(/*with_replica=*/numeric_class.has_value());
}

void VersionKeeper::MergeWishes() {
  AdapterStore::Versions adapters;
  std::map<uint64_t, v1::ModelVersion> checks;
  for (const auto& [session, wanted] : wanted_) {
    for (const v1::ModelVersion& adapter : wanted.adapters()) adapters[adapter.id()] = adapter;
    for (const v1::ModelVersion& check : wanted.checks()) checks[check.id()] = check;
  }
  // These stay while no router is connected.
  for (const auto& [name, adapter] : catalog_.adapters()) {
    if (!adapter.hash().empty()) adapters[adapter.id()] = adapter;
  }
  adapters_.Want(std::move(adapters));
  weights_.Want(catalog_, checks);
}

void VersionKeeper::Broadcast(bool with_replica) {
  v1::SessionResponse news;
  if (with_replica) *news.mutable_replica() = replica_;
  v1::Holdings& holdings = *news.mutable_holdings();
  *holdings.mutable_catalog() = catalog_;
  uint64_t settled = catalog_.revision();
  for (const auto& [session, wanted] : wanted_) {
    settled = std::min(settled, wanted.catalog().revision());
    if (wanted.busy()) holdings.set_busy(true);
  }
  holdings.set_settled_revision(settled);
  adapters_.AddResults(holdings);
  weights_.AddResults(holdings);
  hooks_.broadcast(news);
}

}  // namespace tandem
