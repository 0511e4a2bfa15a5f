#include "router/text/template/built_in_formats.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <vector>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/substitute.h"
#include "proto/model_files/hub_cache.h"
#include "proto/runtime/files.h"
#include "router/text/invalid.h"
#include "router/text/template/budget.h"
#include "router/text/template/python_strings.h"

namespace tandem {
namespace {

constexpr std::string_view kDeepSeekV3 =
#include "formats/deepseek_v3.inc"
    ;
constexpr std::string_view kDeepSeekV31 =
#include "formats/deepseek_v31.inc"
    ;
constexpr std::string_view kDeepSeekV32 =
#include "formats/deepseek_v32.inc"
    ;
constexpr std::string_view kDeepSeekV4 =
#include "formats/deepseek_v4.inc"
    ;
constexpr std::string_view kKimiK3 =
#include "formats/kimi_k3.inc"
    ;
constexpr std::string_view kMistral =
#include "formats/mistral.inc"
    ;

// OpenAI's values of reasoning_effort, from the least to the most.
constexpr std::array<std::string_view, 7> kEfforts = {"none", "minimal", "low", "medium",
                                                      "high", "xhigh",   "max"};

// An instruction to the model, to be read from a family's Python encoder. It is the first string
// that contains `mark` and whose label ends with `label_end`. A template finds it as
// `wording.NAME`.
struct Passage {
  std::string_view name;
  std::string_view mark;
  std::string_view label_end;
};

std::string WithWording(std::string_view format, const std::filesystem::path& encoder,
                        std::initializer_list<Passage> passages) {
  std::error_code missing;
  const bool readable = std::filesystem::file_size(encoder, missing) <= jinja::kMaxSourceBytes;
  const std::vector<PythonString> strings =
      ReadPythonStrings(readable ? ReadTextFile(encoder).value_or("") : "");
  std::string wording;
  for (const Passage& passage : passages) {
    const auto found = std::ranges::find_if(strings, [&](const PythonString& string) {
      return absl::StrContains(string.escaped, passage.mark) &&
             absl::EndsWithIgnoreCase(string.label, passage.label_end);
    });
    if (found != strings.end()) {
      absl::StrAppend(&wording, passage.name, "=\"", found->escaped, "\", ");
    } else if (passage.name == "tools") {
      LOG(WARNING) << "tools will be refused: " << encoder.string()
                   << " is missing, or lacks their instructions (see --chat-template)";
    }
  }
  return absl::StrCat("{%- set wording = namespace(", wording, "file='",
                      encoder.filename().string(), "') %}", format);
}

bool IsDeepSeekV3Family(std::string_view model_type) {
  return model_type == "deepseek_v3" || model_type == "deepseek_v32";
}

// Turns each of kEfforts into the next one up that is `known`, or else the highest. Turning
// thinking off means the lowest. Turning it on means `high`, for a model that can do without.
std::string EffortAlias(const std::vector<std::string_view>& known) {
  if (known.empty()) return "";
  Json nearest;
  size_t next = 0;  // `known` is in the order of kEfforts.
  for (const std::string_view effort : kEfforts) {
    nearest[effort] = known[next];
    if (effort == known[next] && next + 1 < known.size()) ++next;
  }
  return absl::Substitute(
      "{% if reasoning_effort is not defined and enable_thinking is defined %}"
      "{% if not enable_thinking %}{% set reasoning_effort = 'none' %}"
      "{% elif $1 %}{% set reasoning_effort = 'high' %}{% endif %}{% endif %}"
      "{% if reasoning_effort is string %}"
      "{% set reasoning_effort = $0.get(reasoning_effort) or "
      "raise_exception('reasoning_effort must be one of $2') %}{% endif %}",
      nearest.dump(), known.front() == "none", absl::StrJoin(known, ", "));
}

// The efforts among `values`, in the order of kEfforts.
std::vector<std::string_view> EffortsAmong(const Json& values) {
  std::vector<std::string_view> efforts;
  for (const std::string_view effort : kEfforts) {
    if (std::find(values.begin(), values.end(), Json(effort)) != values.end())
      efforts.push_back(effort);
  }
  return efforts;
}

// Null if there is nothing at `pointer`.
Json ValueAt(const Json& root, const char* pointer) {
  const Json::json_pointer place(pointer);
  return root.contains(place) ? root[place] : Json();
}

}  // namespace

absl::StatusOr<std::string> TekkenTemplate(const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / kTekkenFile;
  ASSIGN_OR_RETURN(const Json file, ReadOptionalJsonObject(path));
  if (file.empty()) return "";
  const Json version = ValueAt(file, "/config/version");
  int number = 0;
  for (const int known : {3, 7, 11, 13, 15}) {
    if (version == absl::StrCat("v", known)) number = known;
  }
  if (number == 0) {
    return Invalid(path.string(), ": config.version is ", version.dump(),
                   "; Tandem can write the chats of v3, v7, v11, v13 and v15");
  }
  const Json special = ValueAt(file, "/special_tokens");
  const bool thinks = std::any_of(special.begin(), special.end(), [](const Json& token) {
    return ValueAt(token, "/token_str") == "[THINK]";
  });
  const Json setting = ValueAt(file, "/model_settings_builder/reasoning_effort");
  const std::vector<std::string_view> efforts = EffortsAmong(ValueAt(setting, "/values"));
  const std::vector<std::string_view> usual = EffortsAmong(ValueAt(setting, "/default"));
  const std::string facts = absl::Substitute(
      "{% set tekken = namespace(version=$0, think=$1, efforts=$2, default_effort=$3) %}", number,
      thinks ? "['[THINK]', '[/THINK]']" : "none", Json(efforts).dump(),
      usual.empty() ? "none" : Json(usual.front()).dump());
  return absl::StrCat(facts, EffortAlias(efforts), kMistral);
}

std::string BuiltInTemplate(std::string_view model_type, const std::filesystem::path& folder) {
  const Passage tool_schemas = {"tools", "{tool_schemas}"};
  if (model_type == "deepseek_v32") {
    return WithWording(kDeepSeekV32, folder / kDeepSeekV32Encoder, {tool_schemas});
  }
  if (model_type == "deepseek_v4") {
    return WithWording(
        kDeepSeekV4, folder / kDeepSeekV4Encoder,
        {tool_schemas, {"high", "Reasoning Effort:", "high"}, {"max", "Reasoning Effort:", "max"}});
  }
  if (model_type == "kimi_k3") {
    return WithWording(kKimiK3, folder / kKimiK3Encoder,
                       {{"tools", "# Tools\\n"},
                        {"effort", "`thinking_effort={"},
                        {"required", "`tool_choice=required`"}});
  }
  return "";
}

std::string BuiltInToolTemplate(std::string_view model_type, std::string_view shipped) {
  const auto has = [&](std::string_view text) { return absl::StrContains(shipped, text); };
  if (!IsDeepSeekV3Family(model_type) || !has("<｜tool▁calls▁begin｜>") || has("tools")) return "";
  if (!has("```json")) return std::string(kDeepSeekV31);
  const std::string_view release = has("<｜Assistant｜><think>") ? "R1"
                                   : has("</think>")             ? "R1-0528"
                                                                 : "V3";
  return absl::StrCat("{%- set release = '", release, "' %}", kDeepSeekV3);
}

std::string ThinkingAlias(std::string_view model_type, std::string_view shipped) {
  const auto has = [&](std::string_view text) { return absl::StrContains(shipped, text); };
  if (has("enable_thinking")) return "";
  if (model_type == "gpt_oss") return EffortAlias({"low", "medium", "high"});
  if (has("[MODEL_SETTINGS]")) {
    if (has("not in ['none', 'high']")) return EffortAlias({"none", "high"});
    if (has("not in ['low', 'medium', 'high']")) return EffortAlias({"low", "medium", "high"});
  }
  if (!(IsDeepSeekV3Family(model_type) || model_type == "kimi_k25") || !has("thinking")) return "";
  return "{% if thinking is not defined and enable_thinking is defined %}"
         "{% set thinking = enable_thinking %}{% endif %}";
}

}  // namespace tandem
