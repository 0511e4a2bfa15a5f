#include "router/api/dialect/tool_offer.h"

#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "router/api/dialect/chat_reader.h"

namespace tandem {
namespace {

// Empty if the tool has none.
std::string FunctionName(const Json& definition) {
  absl::Status ignored;
  return JsonField(definition, ignored)["function"]["name"].String().value_or("");
}

}  // namespace

ToolOffer::Entry& ToolOffer::Add(const JsonField& tool, Json definition) {
  // It bounds the reader's memory. The router's limit, on the tools that are allowed, is lower.
  constexpr size_t kMaxOfferedTools = 4096;
  if (tools_.size() == kMaxOfferedTools) {
    tool.Fail(absl::StrCat("is one tool too many; a body may have ", kMaxOfferedTools));
  }
  tools_.push_back({std::move(definition), tool.path()});
  return tools_.back();
}

void ToolOffer::AddAsItIs(const JsonField& tool) {
  if (tool.present()) Add(tool, tool.json());
}

Json& ToolOffer::AddFlat(const JsonField& tool, std::string_view schema_member) {
  Json function;
  function["name"] = tool["name"].Required().String().value_or("");
  if (auto text = tool["description"].String()) function["description"] = *std::move(text);
  if (const JsonField schema = tool[schema_member]; schema.present()) {
    function["parameters"] = schema.json();
  }
  if (const auto strict = tool["strict"].Bool()) function["strict"] = *strict;
  Entry& entry = Add(tool, {{"type", "function"}, {"function", std::move(function)}});
  entry.schema_member = schema_member;
  return entry.definition["function"];
}

void ToolOffer::SetMode(std::string_view mode) {
  if (mode == "none") mode_ = v1::TOOL_MODE_NONE;
  if (mode == "required") mode_ = v1::TOOL_MODE_REQUIRED;
}

void ToolOffer::Require(const JsonField& field, std::string name) {
  if (name.empty()) field.Required().Expected("the name of one of the tools");
  mode_ = v1::TOOL_MODE_REQUIRED;
  required_name_ = std::move(name);
  required_path_ = field.path();
}

void ToolOffer::ReadAllowed(const JsonField& choice,
                            absl::FunctionRef<std::string(const JsonField& item)> name_of) {
  SetMode(ReadOneOf(choice["mode"], {"auto", "required"}));
  absl::flat_hash_set<std::string> offered;
  for (const Entry& tool : tools_) offered.insert(FunctionName(tool.definition));
  absl::flat_hash_set<std::string> allowed;
  choice["tools"].Required().ForEachItem([&](const JsonField& item) {
    std::string name = name_of(item);
    if (!offered.contains(name)) item.Expected("one of the tools");
    allowed.insert(std::move(name));
  });
  std::erase_if(
      tools_, [&](const Entry& tool) { return !allowed.contains(FunctionName(tool.definition)); });
}

void ToolOffer::MoveTo(v1::Chat& chat, FieldNames& names) && {
  if (mode_ == v1::TOOL_MODE_REQUIRED || (mode_ == v1::TOOL_MODE_NONE && !tools_.empty())) {
    chat.mutable_tool_choice()->set_mode(mode_);
  }
  if (!required_name_.empty()) {
    chat.mutable_tool_choice()->set_name(required_name_);
    names["tool_choice.name"] = required_path_;
  }
  if (tools_.empty()) return;
  if (single_call_) chat.mutable_tool_choice()->set_single_call(true);
  Json definitions = Json::array();
  for (Entry& tool : tools_) {
    const std::string index = absl::StrCat("[", definitions.size(), "]");
    const std::string own_path = "tools_json" + index;
    if (!tool.schema_member.empty()) {
      names[own_path + ".function"] = tool.path;
      names[own_path + ".function.parameters"] = absl::StrCat(tool.path, ".", tool.schema_member);
    }
    if (tool.path != "tools" + index) names[own_path] = tool.path;
    definitions.push_back(std::move(tool.definition));
  }
  chat.set_tools_json(ToText(definitions));
}

}  // namespace tandem
