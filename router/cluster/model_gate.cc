#include "router/cluster/model_gate.h"

#include <algorithm>
#include <set>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace tandem {
namespace {

constexpr size_t kMaxShownValueBytes = 200;
constexpr size_t kRememberedUpdates = 64;

// A replica is known by the weights that it started with, whatever it has been updated to.
const std::string& FirstWeightsOf(const v1::ReplicaInfo& replica) {
  const std::string& first = replica.first_weights_hash();
  return first.empty() ? replica.weights_hash() : first;
}

template <class... Parts>
absl::Status AnotherModel(const Parts&... how) {
  return absl::FailedPreconditionError(absl::StrCat("it serves another model: ", how...));
}

template <class Map>
std::string ValueIn(const Map& map, const std::string& key) {
  const auto found = map.find(key);
  return found == map.end() ? "missing" : found->second;
}

// A cut must not split a character, since the text goes into a protobuf string.
std::string Shown(const std::string& value) {
  if (value.size() <= kMaxShownValueBytes) return value;
  size_t end = kMaxShownValueBytes;
  while (end > 0 && (value[end] & 0xC0) == 0x80) --end;
  return value.substr(0, end) + "...";
}

}  // namespace

absl::Status ModelGate::Admit(const v1::ReplicaInfo& replica) {
  if (replica.weights_hash().empty() || replica.settings().empty()) {
    return absl::FailedPreconditionError(
        "it does not name its model: its greeting lacks the weights' hash or the settings");
  }
  RETURN_IF_ERROR(CheckSettings(replica));
  RETURN_IF_ERROR(CheckWeights(replica));
  model_.settings.insert(replica.settings().begin(), replica.settings().end());
  if (model_.weights.empty()) {
    model_.weights = FirstWeightsOf(replica);
    LOG(INFO) << "from now on only weights with the hash " << model_.weights << " are used";
  }
  return absl::OkStatus();
}

void ModelGate::NoteUpdate(const std::string& weights_hash) {
  if (weights_hash.empty() || std::ranges::count(updates_, weights_hash) > 0) return;
  if (updates_.size() == kRememberedUpdates) updates_.pop_front();
  updates_.push_back(weights_hash);
}

absl::Status ModelGate::CheckSettings(const v1::ReplicaInfo& replica) const {
  if (model_.settings.empty()) return absl::OkStatus();
  std::set<std::string> keys;
  for (const auto& [key, value] : model_.settings) keys.insert(key);
  for (const auto& [key, value] : replica.settings()) keys.insert(key);
  for (const std::string& key : keys) {
    const std::string theirs = ValueIn(replica.settings(), key);
    const std::string ours = ValueIn(model_.settings, key);
    if (theirs == ours) continue;
    return AnotherModel("in its config.json ", key, " is ", Shown(theirs), ", not ", Shown(ours));
  }
  return absl::OkStatus();
}

absl::Status ModelGate::CheckWeights(const v1::ReplicaInfo& replica) const {
  const std::string& theirs = FirstWeightsOf(replica);
  if (!model_.weights.empty()) {
    for (const std::string& hash : {theirs, replica.weights_hash()}) {
      if (hash == model_.weights || std::ranges::count(updates_, hash) > 0) return absl::OkStatus();
    }
    return AnotherModel("its weights have the hash ", theirs, ", not ", model_.weights, way_out_);
  }
  // The hub lists hashes of files, not of tensors, so it vouches only for the same shards.
  if (model_.files.empty()) return absl::OkStatus();
  const auto listed = [&](const auto& file) {
    return ValueIn(model_.files, file.first) == file.second;
  };
  const auto& files = replica.weight_files();
  if (!files.empty() && std::all_of(files.begin(), files.end(), listed)) return absl::OkStatus();
  return AnotherModel("its weights have the hash ", theirs,
                      ", and its files are not those that the hub lists", way_out_);
}

}  // namespace tandem
