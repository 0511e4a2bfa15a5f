#include "proto/model_files/python_json.h"

#include <algorithm>
#include <array>
#include <limits>
#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"

namespace tandem {
namespace {

constexpr std::string_view kTag = "__float__";

struct SpecialFloat {
  std::string_view name;
  double value;
};
constexpr std::array<SpecialFloat, 3> kSpecialFloats = {
    {{"Infinity", std::numeric_limits<double>::infinity()},
     {"-Infinity", -std::numeric_limits<double>::infinity()},
     {"NaN", std::numeric_limits<double>::quiet_NaN()}}};

// The size of the JSON string that begins `text`, quotes included.
size_t StringSize(std::string_view text) {
  size_t at = 1;
  while (at < text.size() && text[at] != '"') at += text[at] == '\\' ? 2 : 1;
  return std::min(at + 1, text.size());
}

}  // namespace

std::string TagSpecialFloats(std::string_view text) {
  std::string tagged;
  tagged.reserve(text.size());
  while (!text.empty()) {
    const auto* special = std::ranges::find_if(
        kSpecialFloats, [&](const SpecialFloat& one) { return text.starts_with(one.name); });
    if (special != kSpecialFloats.end()) {
      absl::StrAppend(&tagged, "{\"", kTag, "\":\"", special->name, "\"}");
      text.remove_prefix(special->name.size());
    } else {
      const size_t size = text.front() == '"' ? StringSize(text) : 1;
      tagged += text.substr(0, size);
      text.remove_prefix(size);
    }
  }
  return tagged;
}

void DecodeSpecialFloats(Json& value) {
  if (!value.is_structured()) return;
  if (value.size() == 1 && value.contains(kTag) && value.front().is_string()) {
    const std::string name = value.front();
    const auto* special = std::ranges::find(kSpecialFloats, name, &SpecialFloat::name);
    if (special != kSpecialFloats.end()) value = special->value;
    return;
  }
  for (Json& child : value) DecodeSpecialFloats(child);
}

}  // namespace tandem
