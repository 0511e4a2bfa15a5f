#include "router/cluster/versions.h"

#include <algorithm>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "proto/fingerprint.h"
#include "proto/runtime/metrics.h"
#include "router/request/model_name.h"

namespace tandem {
namespace {

// Returns whether any has gone.
bool ForgetUnused(std::vector<std::weak_ptr<const v1::ModelVersion>>& versions) {
  return std::erase_if(versions, [](const auto& version) { return version.expired(); }) > 0;
}

}  // namespace

// With the time as the revision, the later of two changes wins even if their routers were cut off
// from each other.
void Versions::Publish(v1::Catalog catalog) {
  const uint64_t now = absl::ToUnixMicros(absl::Now());
  catalog.set_revision(std::max(catalog_.revision() + 1, now));
  Adopt(std::move(catalog));
}

void Versions::TryAdapter(const v1::ModelVersion& version) {
  tried_adapters_[version.id()] = version;
  ++wishes_serial_;
}

void Versions::TryWeights(const v1::ModelVersion& version) {
  tried_weights_[version.id()] = version;
  ++wishes_serial_;
}

void Versions::EndTrial(uint64_t id) {
  tried_adapters_.erase(id);
  tried_weights_.erase(id);
  ++wishes_serial_;
}

void Versions::FollowReplicas() {
  for (const Replica& replica : replicas_) {
    if (!replica.ready()) continue;
    max_adapter_rank_ = replica.info->max_adapter_rank();
    const v1::Catalog& theirs = replica.holdings.catalog();
    if (theirs.revision() > catalog_.revision()) Adopt(theirs);
  }
  ConcludeUpdate();
  for (Replica& replica : replicas_) replica.lag = replica.ready() ? LagOf(replica) : "";
  LearnStartAdapters();
}

void Versions::TellReplicas(bool has_calls) {
  const bool busy = has_calls && catalog_.pause() == v1::Catalog::PAUSE_WAIT;
  if (std::exchange(busy_, busy) != busy) ++wishes_serial_;
  if (ForgetUnused(retired_adapters_)) ++wishes_serial_;
  if (ForgetUnused(retired_weights_)) ++wishes_serial_;
  for (Replica& replica : replicas_) {
    if (!replica.takes_updates() || replica.wishes_serial == wishes_serial_) continue;
    replica.wishes_serial = wishes_serial_;
    v1::Order order;
    *order.mutable_wanted() = Wishes();
    replica.link->Send(std::move(order));
  }
}

absl::StatusOr<SharedVersion> Versions::FindAdapter(const std::string& model,
                                                    std::string_view fingerprint) const {
  const std::string_view numeric_class = FingerprintWithoutAdapter(fingerprint);
  const auto fits = [&](const SharedVersion& adapter) {
    return numeric_class == fingerprint ||
           FingerprintWithAdapter(numeric_class, adapter ? adapter->hash() : "") == fingerprint;
  };
  if (const auto named = adapters_.find(model); named != adapters_.end()) {
    if (fits(named->second)) return named->second;
    return absl::FailedPreconditionError(absl::StrCat(
        "fingerprint is that of another adapter; this one has the hash ", named->second->hash()));
  }
  if (!model.empty() && model != model_name_) {
    v1::GetModelResponse served;
    Describe(served);
    return CheckModelName(model, served);
  }
  if (fits(nullptr)) return nullptr;
  for (const auto& [name, adapter] : adapters_) {
    if (model.empty() && fits(adapter)) return adapter;
  }
  return absl::FailedPreconditionError(model.empty()
                                           ? "fingerprint is that of an adapter that is not loaded"
                                           : "fingerprint is that of an adapter, and model is not");
}

SharedVersion Versions::UseWeights(const Replica& replica) {
  if (weights_ != nullptr && weights_->hash() == replica.info->weights_hash()) return weights_;
  RetireWeights();
  const auto weights = std::make_shared<v1::ModelVersion>(catalog_.weights());
  weights->set_hash(replica.info->weights_hash());
  weights_ = weights;
  return weights_;
}

bool Versions::holds_new_requests() const {
  return catalog_.has_next_weights() || catalog_.pause() == v1::Catalog::PAUSE_KEEP;
}

bool Versions::IsGone(const v1::ModelVersion& weights) const {
  if (!catalog_.has_weights() || catalog_.weights().hash() == weights.hash()) return false;
  return std::ranges::none_of(replicas_, [&](const Replica& replica) {
    return replica.ready() && replica.info->weights_hash() == weights.hash();
  });
}

void Versions::Describe(v1::GetModelResponse& model) const {
  model.set_name(model_name_);
  for (const auto& [name, version] : adapters_) {
    v1::Adapter& adapter = *model.add_adapters();
    adapter.set_name(name);
    adapter.set_hash(version->hash());
  }
  model.set_weight_version(catalog_.weights().label());
  model.set_paused(catalog_.pause() != v1::Catalog::PAUSE_UNSPECIFIED);
  model.set_max_adapter_rank(max_adapter_rank_);
}

std::string Versions::Metrics() const {
  const bool paused = catalog_.pause() != v1::Catalog::PAUSE_UNSPECIFIED;
  MetricsPage page;
  page.Gauge("tandem_adapters", "Adapters that requests can name.", adapters_.size());
  page.Gauge("tandem_paused", "1 between /pause and /resume.", paused ? 1 : 0);
  page.Gauge("tandem_updating", "1 while new requests wait for new weights.",
             catalog_.has_next_weights() ? 1 : 0);
  return page.text();
}

void Versions::Adopt(v1::Catalog catalog) {
  if (catalog.has_next_weights() || catalog.weights().id() != catalog_.weights().id()) {
    RetireWeights();
  }
  catalog_ = std::move(catalog);
  ListAdapters();
  ++wishes_serial_;
}

// A name keeps its adapter for as long as a replica has that one. So in a rolling restart with
// other files, it changes when the last of the old replicas has gone.
void Versions::LearnStartAdapters() {
  const auto is_held = [&](const std::string& hash) {
    return std::ranges::any_of(replicas_, [&](const Replica& replica) {
      return replica.takes_new_work() && replica.adapters.contains(hash);
    });
  };
  bool changed = false;
  for (const Replica& replica : replicas_) {
    if (!replica.takes_new_work()) continue;
    for (const auto& [name, hash] : replica.start_adapters) {
      if (name == model_name_ || is_held(start_adapters_[name])) continue;
      start_adapters_[name] = hash;
      changed = true;
    }
  }
  if (changed) ListAdapters();
}

void Versions::ListAdapters() {
  std::map<std::string, v1::ModelVersion> listed;
  for (const auto& [name, hash] : start_adapters_) listed[name].set_hash(hash);
  for (const auto& [name, version] : catalog_.adapters()) listed[name] = version;

  std::map<std::string, SharedVersion> before = std::exchange(adapters_, {});
  for (auto& [name, version] : listed) {
    if (version.hash().empty()) continue;
    SharedVersion& old = before[name];
    const bool same = old && old->id() == version.id() && old->hash() == version.hash();
    adapters_[name] =
        same ? std::exchange(old, nullptr) : std::make_shared<v1::ModelVersion>(std::move(version));
  }
  // Those of --lora-modules have no id, and stay loaded anyway.
  for (const auto& [name, old] : before) {
    if (old && old->id() != 0) retired_adapters_.push_back(old);
  }
}

void Versions::ConcludeUpdate() {
  if (!catalog_.has_next_weights()) return;
  const v1::LoadResult* conclusion = nullptr;
  bool all_failed = true;
  for (const Replica& replica : replicas_) {
    if (!replica.takes_updates()) continue;
    const v1::LoadResult* result = replica.FindResult(catalog_.next_weights().id());
    all_failed &= result != nullptr && result->code() != 0;
    if (result != nullptr && (conclusion == nullptr || result->code() == 0)) conclusion = result;
  }
  if (conclusion == nullptr || (conclusion->code() != 0 && !all_failed)) return;

  v1::Catalog concluded = catalog_;
  concluded.clear_next_weights();
  concluded.clear_aborts_requests();
  if (all_failed) {
    *concluded.mutable_refused() = *conclusion;
  } else {
    v1::ModelVersion& weights = *concluded.mutable_weights();
    weights = conclusion->version();
    if (weights.label().empty()) weights.set_label(weights.hash());
  }
  Publish(std::move(concluded));
}

std::string Versions::LagOf(const Replica& replica) const {
  const v1::ReplicaInfo& info = *replica.info;
  const std::string& due =
      catalog_.has_weights() ? catalog_.weights().hash() : info.first_weights_hash();
  if (due.empty() || due == info.weights_hash()) return "";
  if (!info.takes_updates()) return "the weights have been updated, and it has no --updates-dir";
  const v1::LoadResult* result = replica.FindResult(catalog_.weights().id());
  if (result == nullptr || result->code() == 0) return "it has yet to load the updated weights";
  return absl::StrCat("it cannot load the updated weights: ", absl::CHexEscape(result->message()));
}

void Versions::RetireWeights() {
  if (weights_ == nullptr) return;
  retired_weights_.push_back(std::exchange(weights_, nullptr));
  ++wishes_serial_;
}

v1::Wanted Versions::Wishes() const {
  v1::Wanted wanted;
  *wanted.mutable_catalog() = catalog_;
  for (const auto& [name, adapter] : adapters_) {
    if (adapter->id() != 0) *wanted.add_adapters() = *adapter;
  }
  for (const auto& retired : retired_adapters_) {
    if (const SharedVersion adapter = retired.lock()) *wanted.add_adapters() = *adapter;
  }
  for (const auto& retired : retired_weights_) {
    if (const SharedVersion weights = retired.lock()) wanted.add_weights_in_use(weights->hash());
  }
  for (const auto& [id, adapter] : tried_adapters_) *wanted.add_adapters() = adapter;
  for (const auto& [id, weights] : tried_weights_) *wanted.add_checks() = weights;
  wanted.set_busy(busy_);
  return wanted;
}

}  // namespace tandem
