#pragma once

#include <gtest/gtest.h>

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "absl/strings/str_replace.h"
#include "router/text/output/tool_format.h"

namespace tandem {

// How a family's models write calls, spelled out apart from the code under test.
struct Family {
  std::string name;
  const ToolFormat* format;
  std::string open, separator, close;  // Before, between and after the calls.
  std::string call;                    // Of $NAME with $ARGUMENTS.
  // With $KEY, $VALUE, and $TYPE or $IS_STRING. Empty if the arguments are JSON.
  std::string parameter;

  bool shows_types() const {
    return name != "QwenXml" && !name.starts_with("Glm") && name != "MiniMaxM2";
  }

  std::string Parameter(const std::string& key, const Json& value) const {
    return absl::StrReplaceAll(
        parameter, {{"$KEY", key},
                    {"$TYPE", value.type_name()},
                    {"$IS_STRING", value.is_string() ? "true" : "false"},
                    {"$VALUE", value.is_string() ? value.get<std::string>() : value.dump()}});
  }

  std::string Call(const std::string& tool, const Json& arguments) const {
    std::string text = parameter.empty() ? arguments.dump() : "";
    for (const auto& [key, value] : arguments.items()) text += Parameter(key, value);
    return absl::StrReplaceAll(call, {{"$NAME", tool}, {"$ARGUMENTS", text}});
  }

  std::string Only(const std::string& tool, const Json& arguments) const {
    return open + Call(tool, arguments) + close;
  }

  friend void PrintTo(const Family& family, std::ostream* out) { *out << family.name; }
};

inline std::vector<Family> Families() {
  const std::string invoke = "<｜DSML｜invoke name=\"$NAME\">\n$ARGUMENTS</｜DSML｜invoke>";
  const std::string parameter =
      "<｜DSML｜parameter name=\"$KEY\" string=\"$IS_STRING\">$VALUE</｜DSML｜parameter>\n";
  return {
      {"QwenXml", &QwenXmlFormat(), "", "\n", "",
       "<tool_call>\n<function=$NAME>\n$ARGUMENTS</function>\n</tool_call>",
       "<parameter=$KEY>\n$VALUE\n</parameter>\n"},
      {"Glm", &GlmFormat(), "", "", "", "<tool_call>$NAME$ARGUMENTS</tool_call>",
       "<arg_key>$KEY</arg_key><arg_value>$VALUE</arg_value>"},
      {"Glm45", &Glm45Format(), "", "\n", "", "<tool_call>$NAME\n$ARGUMENTS</tool_call>",
       "<arg_key>$KEY</arg_key>\n<arg_value>$VALUE</arg_value>\n"},
      {"MiniMaxM2", &MiniMaxM2Format(), "\n<minimax:tool_call>\n", "\n", "\n</minimax:tool_call>",
       "<invoke name=\"$NAME\">\n$ARGUMENTS</invoke>",
       "<parameter name=\"$KEY\">$VALUE</parameter>\n"},
      {"DeepSeekV3", &DeepSeekV3Format(), "<｜tool▁calls▁begin｜>", "\n", "<｜tool▁calls▁end｜>",
       "<｜tool▁call▁begin｜>function<｜tool▁sep｜>$NAME\n```json\n$ARGUMENTS\n```<"
       "｜tool▁call▁end｜>"},
      {"DeepSeekV31", &DeepSeekV31Format(), "<｜tool▁calls▁begin｜>", "", "<｜tool▁calls▁end｜>",
       "<｜tool▁call▁begin｜>$NAME<｜tool▁sep｜>$ARGUMENTS<｜tool▁call▁end｜>"},
      {"DeepSeekV32", &DeepSeekV32Format(), "\n\n<｜DSML｜function_calls>\n", "\n",
       "\n</｜DSML｜function_calls>", invoke, parameter},
      {"DeepSeekV4", &DeepSeekV4Format(), "\n\n<｜DSML｜tool_calls>\n", "\n",
       "\n</｜DSML｜tool_calls>", invoke, parameter},
      {"KimiK2", &KimiK2Format(), "<|tool_calls_section_begin|>", "", "<|tool_calls_section_end|>",
       "<|tool_call_begin|>functions.$NAME:12<|tool_call_argument_begin|>$ARGUMENTS<|tool_call_end|"
       ">"},
      {"KimiK3", &KimiK3Format(), "<|open|>tools<|sep|>", "", "<|close|>tools<|sep|>",
       R"(<|open|>call tool="$NAME" index="1"<|sep|>$ARGUMENTS<|close|>call<|sep|>)",
       R"(<|open|>argument key="$KEY" type="$TYPE"<|sep|>$VALUE<|close|>argument<|sep|>)"}};
}

}  // namespace tandem
