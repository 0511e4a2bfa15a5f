#include "router/text/output/tools.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <string_view>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"

namespace tandem {
namespace {

constexpr size_t kMaxTools = 512;
constexpr size_t kMaxNameSize = 128;

// Null for a key that is missing or whose value is null.
const Json* Find(const Json& object, const char* key) {
  const auto found = object.find(key);
  return found == object.end() || found->is_null() ? nullptr : &*found;
}

absl::Status Expected(std::string_view place, std::string_view wanted, const Json* value) {
  constexpr size_t kMaxShown = 60;
  std::string shown = value ? value->dump(-1, ' ', /*ensure_ascii=*/true) : "missing";
  if (shown.size() > kMaxShown) shown = shown.substr(0, kMaxShown) + "...";
  return absl::InvalidArgumentError(absl::StrCat(place, " is ", shown, "; it must be ", wanted));
}

bool IsName(std::string_view name) {
  return !name.empty() && name.size() <= kMaxNameSize && std::ranges::all_of(name, [](char c) {
    return absl::ascii_isalnum(c) || c == '_' || c == '-' || c == '.';
  });
}

absl::StatusOr<std::string> ReadSchema(const Json* parameters, const std::string& place) {
  if (!parameters) return R"({"type":"object","properties":{},"additionalProperties":false})";
  if (!parameters->is_object()) return Expected(place, "a JSON schema object", parameters);
  const Json* type = Find(*parameters, "type");
  if (type && *type != "object") return Expected(place + ".type", "\"object\"", type);
  Json schema = *parameters;
  schema["type"] = "object";
  return schema.dump();
}

absl::StatusOr<Tool> ReadTool(const Json& tool, const std::string& place) {
  if (!tool.is_object()) return Expected(place, "an object", &tool);
  const Json* type = Find(tool, "type");
  if (!type || *type != "function") return Expected(place + ".type", "\"function\"", type);
  const Json* function = Find(tool, "function");
  if (!function || !function->is_object()) {
    return Expected(place + ".function", "an object", function);
  }
  const Json* name = Find(*function, "name");
  if (!name || !name->is_string() || !IsName(name->get_ref<const std::string&>())) {
    return Expected(place + ".function.name",
                    absl::StrCat("1 to ", kMaxNameSize, " letters, digits, '_', '-' or '.'"), name);
  }
  const Json* description = Find(*function, "description");
  if (description && !description->is_string()) {
    return Expected(place + ".function.description", "a string", description);
  }
  const Json* strict = Find(*function, "strict");
  if (strict && !strict->is_boolean()) {
    return Expected(place + ".function.strict", "true or false", strict);
  }
  ASSIGN_OR_RETURN(std::string schema,
                   ReadSchema(Find(*function, "parameters"), place + ".function.parameters"));
  return Tool{name->get<std::string>(), std::move(schema), strict && strict->get<bool>()};
}

}  // namespace

absl::StatusOr<std::vector<Tool>> ReadTools(const Json& tools) {
  if (!tools.is_array()) return Expected("tools_json", "an array", &tools);
  if (tools.size() > kMaxTools) {
    return absl::InvalidArgumentError(
        absl::StrCat("tools_json has ", tools.size(), " tools; the limit is ", kMaxTools));
  }
  std::vector<Tool> result;
  absl::flat_hash_set<std::string> names;
  for (const Json& entry : tools) {
    const std::string place = absl::StrCat("tools_json[", result.size(), "]");
    ASSIGN_OR_RETURN(Tool tool, ReadTool(entry, place));
    if (!names.insert(tool.name).second) {
      return absl::InvalidArgumentError(absl::StrCat(place, ".function.name is \"", tool.name,
                                                     "\", as an earlier tool's is; rename one"));
    }
    result.push_back(std::move(tool));
  }
  return result;
}

}  // namespace tandem
