#include "engine/checkpoint/config.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "engine/checkpoint/gguf_weights.h"
#include "proto/model_files/gguf/file_names.h"

namespace tandem {
namespace {

// Far above any real size, and small enough that sums of a few sizes fit an int.
constexpr int kMaxInt = 1 << 26;

bool IsInt(const Json& value, int min) {
  const double number = value.is_number() ? value.get<double>() : NAN;
  return number >= min && number <= kMaxInt && number == std::floor(number);
}

bool IsFinite(const Json& value) { return value.is_number() && std::isfinite(value.get<double>()); }

// As Python would write it.
std::string ShowSetting(const Json& value) {
  if (!value.is_number() || IsFinite(value)) return value.dump(-1, ' ', true).substr(0, 200);
  if (std::isnan(value.get<double>())) return "NaN";
  return value > 0 ? "Infinity" : "-Infinity";
}

}  // namespace

Config::Config(std::shared_ptr<const Json> json, std::filesystem::path folder, std::string prefix,
               std::shared_ptr<absl::Status> status)
    : json_(std::move(json)),
      folder_(std::move(folder)),
      prefix_(std::move(prefix)),
      status_(std::move(status)) {}

absl::StatusOr<Config> Config::Read(const std::filesystem::path& file) {
  ASSIGN_OR_RETURN(Json json, ReadJsonObject(file));
  if (IsGgufFile(file.parent_path())) {
    RETURN_IF_ERROR(AddRopeDivisors(file.parent_path(), json));
  }
  return Config(std::make_shared<Json>(std::move(json)), file.parent_path(), file.string() + ": ",
                std::make_shared<absl::Status>());
}

absl::StatusOr<Config> Config::ReadSibling(std::string_view name) const {
  absl::StatusOr<Config> sibling = Read(folder_ / name);
  if (!absl::IsNotFound(sibling.status())) return sibling;
  return Config(std::make_shared<Json>(Json::object()), folder_, "",
                std::make_shared<absl::Status>());
}

Config Config::MovedTo(const std::filesystem::path& folder) const {
  return {json_, folder, prefix_, std::make_shared<absl::Status>()};
}

const Json* Config::Find(std::string_view key) const {
  const auto found = json_->find(key);
  return found == json_->end() || found->is_null() ? nullptr : &*found;
}

bool Config::Has(std::string_view key) const { return Find(key) != nullptr; }

bool Config::IsEmpty(std::string_view key) const { return !Has(key) || Find(key)->empty(); }

bool Config::IsInfinite(std::string_view key) const { return Has(key) && *Find(key) == INFINITY; }

bool Config::IsNull(std::string_view key) const { return json_->contains(key) && !Has(key); }

bool Config::IsString(std::string_view key) const { return Has(key) && Find(key)->is_string(); }

bool Config::IsNumber(std::string_view key) const { return Has(key) && Find(key)->is_number(); }

bool Config::IsTurnedOn(std::string_view key) const {
  return !IsEmpty(key) && (Find(key)->is_structured() || *Find(key) == Json(true));
}

std::string_view Config::Spelling(std::initializer_list<std::string_view> keys) const {
  const auto* found = std::ranges::find_if(keys, [&](std::string_view key) { return Has(key); });
  return found == keys.end() ? *keys.begin() : *found;
}

int Config::Int(std::string_view key, std::optional<int> fallback, int min) const {
  const Json* value = Find(key);
  if (value == nullptr && fallback) return *fallback;
  if (value != nullptr && IsInt(*value, min)) return value->get<int>();
  Refuse(key, absl::StrCat("it must be an integer from ", min, " to ", kMaxInt));
  return 1;
}

int Config::IntUpTo(std::string_view key, int most, std::optional<int> fallback, int min) const {
  const int value = Int(key, fallback, min);
  if (value <= most) return value;
  Refuse(key, absl::StrCat("it can be at most ", most));
  return std::max(min, most);
}

double Config::Positive(std::string_view key, std::optional<double> fallback) const {
  const Json* value = Find(key);
  if (value == nullptr && fallback) return *fallback;
  if (value != nullptr && IsFinite(*value) && value->get<double>() > 0) {
    return value->get<double>();
  }
  Refuse(key, "it must be a finite number above 0");
  return 1;
}

double Config::Number(std::string_view key, std::optional<double> fallback) const {
  const Json* value = Find(key);
  if (value == nullptr && fallback) return *fallback;
  if (value != nullptr && IsFinite(*value)) return value->get<double>();
  Refuse(key, "it must be a finite number");
  return 1;
}

bool Config::Bool(std::string_view key, bool fallback) const {
  const Json* value = Find(key);
  if (value != nullptr && value->is_boolean()) return value->get<bool>();
  if (value != nullptr) Refuse(key, "it must be true or false");
  return fallback;
}

std::string Config::String(std::string_view key, std::string_view fallback) const {
  const Json* value = Find(key);
  if (value != nullptr && value->is_string()) return value->get<std::string>();
  if (value != nullptr) Refuse(key, "it must be a string");
  return std::string(fallback);
}

std::vector<std::string> Config::Strings(std::string_view key) const {
  const Json* value = Find(key);
  if (value == nullptr) return {};
  if (value->is_array() && std::ranges::all_of(*value, &Json::is_string)) {
    return value->get<std::vector<std::string>>();
  }
  Refuse(key, "it must be a list of strings");
  return {};
}

std::vector<int> Config::Ints(std::string_view key, int min) const {
  const Json* value = Find(key);
  if (value == nullptr) return {};
  const auto in_range = [&](const Json& item) { return IsInt(item, min); };
  if (value->is_array() && std::ranges::all_of(*value, in_range)) {
    return value->get<std::vector<int>>();
  }
  Refuse(key, absl::StrCat("it must be a list of integers from ", min, " to ", kMaxInt));
  return {};
}

std::vector<double> Config::Positives(std::string_view key) const {
  const Json* value = Find(key);
  if (value == nullptr) return {};
  const auto positive = [](const Json& item) { return IsFinite(item) && item.get<double>() > 0; };
  if (value->is_array() && std::ranges::all_of(*value, positive)) {
    return value->get<std::vector<double>>();
  }
  Refuse(key, "it must be a list of positive numbers");
  return {};
}

std::vector<bool> Config::Choices(std::string_view key, int layers, std::string_view yes,
                                  std::string_view no) const {
  std::vector<std::string> items;
  if (IsString(key)) {
    for (const char letter : String(key, "").substr(0, layers + 1)) items.emplace_back(1, letter);
  } else {
    items = Strings(key);
  }
  if (items.size() != layers ||
      std::ranges::count(items, yes) + std::ranges::count(items, no) != layers) {
    Refuse(key, absl::StrCat("each of the ", layers, " layers must be ", yes, " or ", no));
  }
  items.resize(layers);
  std::vector<bool> choices(layers);
  for (int layer = 0; layer < layers; ++layer) choices[layer] = items[layer] == yes;
  return choices;
}

std::vector<std::string> Config::Keys() const {
  std::vector<std::string> keys;
  for (const auto& item : json_->items()) keys.push_back(item.key());
  return keys;
}

Config Config::Child(std::string_view key) const {
  const Json* value = Find(key);
  const bool is_object = value != nullptr && value->is_object();
  if (value != nullptr && !is_object) Refuse(key, "it must be an object");
  std::shared_ptr<const Json> child = is_object ? std::shared_ptr<const Json>(json_, value)
                                                : std::make_shared<const Json>(Json::object());
  return {std::move(child), folder_, absl::StrCat(prefix_, key, "."), status_};
}

void Config::Refuse(std::string_view key, std::string_view reason) const {
  if (!status_->ok()) return;  // Only the first is kept, and showing a large value is slow.
  const Json* value = Find(key);
  const std::string shown = value == nullptr ? "missing" : ShowSetting(*value);
  status_->Update(
      absl::InvalidArgumentError(absl::StrCat(prefix_, key, " is ", shown, "; ", reason)));
}

}  // namespace tandem
