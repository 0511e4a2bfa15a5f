#include "worker/versions/same_settings.h"

#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"

namespace tandem {
namespace {

using SettingsByKey = std::map<std::string, std::string>;

// Without nulls, and with RoPE's keys under one name wherever they stand.
SettingsByKey Comparable(const SettingsByKey& settings) {
  SettingsByKey comparable;
  for (const auto& [key, value] : settings) {
    if (value == "null") continue;
    const std::string plain = absl::StrReplaceAll(key, {{"rope_scaling.type", "rope_type"},
                                                        {"rope_parameters.type", "rope_type"},
                                                        {"rope_scaling.", ""},
                                                        {"rope_parameters.", ""}});
    comparable[plain] = value;
  }
  return comparable;
}

// A config that scales no RoPE need not say so.
std::string RopeScalings(const SettingsByKey& settings) {
  std::set<std::string> types;
  for (const auto& [key, value] : settings) {
    if (absl::EndsWith(key, "rope_type") && value != R"("default")") types.insert(value);
  }
  return types.empty() ? R"("default")" : absl::StrJoin(types, ", ");
}

absl::Status Contradiction(const std::string& key, const std::string& update,
                           const std::string& served) {
  constexpr size_t kMaxShownBytes = 200;
  return absl::InvalidArgumentError(absl::StrCat(
      "in the update's config.json ", key, " is ", update.substr(0, kMaxShownBytes), ", not ",
      served.substr(0, kMaxShownBytes), "; start new servers to serve another model"));
}

}  // namespace

absl::Status CheckSameSettings(const std::map<std::string, std::string>& served,
                               const std::map<std::string, std::string>& update) {
  const SettingsByKey ours = Comparable(served);
  const SettingsByKey theirs = Comparable(update);
  for (const auto& [key, value] : theirs) {
    const auto found = ours.find(key);
    if (found != ours.end() && found->second != value) {
      return Contradiction(key, value, found->second);
    }
  }
  if (RopeScalings(theirs) == RopeScalings(ours)) return absl::OkStatus();
  return Contradiction("rope_type", RopeScalings(theirs), RopeScalings(ours));
}

}  // namespace tandem
