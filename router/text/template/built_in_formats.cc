#include "router/text/template/built_in_formats.h"

#include <algorithm>

#include "absl/log/log.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "proto/model_files/hub_cache.h"
#include "proto/runtime/files.h"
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

}  // namespace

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

std::string_view ThinkingAlias(std::string_view model_type, std::string_view shipped) {
  if (!IsDeepSeekV3Family(model_type) || !absl::StrContains(shipped, "thinking") ||
      absl::StrContains(shipped, "enable_thinking")) {
    return "";
  }
  return "{% if thinking is not defined and enable_thinking is defined %}"
         "{% set thinking = enable_thinking %}{% endif %}";
}

}  // namespace tandem
