// The grammars of a CallSyntax.

#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "router/text/output/call_syntax.h"
#include "router/text/output/output_grammar.h"

namespace tandem {
namespace {

using Halves = std::pair<std::string, std::string>;
using Typing = ParameterSyntax::Typing;

std::string AsGrammarText(std::string_view tag) { return absl::StrReplaceAll(tag, {{"~", ""}}); }

// The start that all spellings of `tag` share.
std::string_view Trigger(std::string_view tag) { return tag.substr(0, tag.find_first_of("~\n{")); }

// Describes `syntax` as the JSON that ParametersToEbnf takes.
Json Describe(const ParameterSyntax& syntax) {
  const auto [before_key, after_key] = Halves(absl::StrSplit(AsGrammarText(syntax.open), "{key}"));
  Json before_value;
  for (const std::string type : {"string", "number", "boolean", "null", "array", "object"}) {
    const std::string flag = type == "string" ? "true" : "false";
    const std::string& shown = syntax.typing == Typing::kStringFlag ? flag : type;
    before_value[type] =
        absl::StrCat(absl::StrReplaceAll(after_key, {{"{type}", shown}}), syntax.padding);
  }
  return {{"before_key", before_key},
          {"before_value", before_value},
          {"close", syntax.close},
          {"after_value", absl::StrCat(syntax.padding, syntax.close, syntax.after)},
          {"none", syntax.none},
          {"escaped_keys", syntax.escaped_keys},
          {"python_literals", syntax.typing == Typing::kSchemaOrPython}};
}

// One tag for each tool.
Json CallTags(const CallSyntax& syntax, std::span<const Tool> tools) {
  Json tags = Json::array();
  for (const Tool& tool : tools) {
    // The tag begins with what is fixed. An index, or an id, ends that part.
    const bool has_id = !syntax.id_open.empty();
    const std::string name = absl::StrCat(syntax.name_prefix, tool.name, has_id ? "{id}" : "");
    const std::string head = absl::StrReplaceAll(AsGrammarText(syntax.head), {{"{name}", name}});
    const auto [begin, rest] = Halves(absl::StrSplit(head, has_id ? "{id}" : "{index}"));
    Json content = ArgumentsFormat(tool);
    if (syntax.parameters) content["parameters"] = Describe(*syntax.parameters);
    if (syntax.gemma_notation) content["gemma_notation"] = true;
    if (!rest.empty()) {
      const Json id = SequenceFormat(TextFormat(syntax.id_open), RegexFormat("[a-zA-Z0-9]{9}"));
      const Json varying = has_id ? OptionalFormat(id) : RegexFormat("[0-9]{1,5}");
      content = SequenceFormat(SequenceFormat(varying, TextFormat(rest)), content);
    }
    const std::string_view end = syntax.parameters ? syntax.parameters->end : "";
    tags.push_back(TagFormat(begin, content, absl::StrCat(end, AsGrammarText(syntax.tail))));
  }
  return tags;
}

Json Calls(const CallSyntax& syntax, std::span<const Tool> tools, bool single_call) {
  Json calls = {{"type", "tags_with_separator"},
                {"tags", CallTags(syntax, tools)},
                {"separator", syntax.separator},
                {"at_least_one", true},
                {"stop_after_first", single_call}};
  if (syntax.section_open.empty()) return calls;
  return TagFormat(AsGrammarText(syntax.section_open), calls, AsGrammarText(syntax.section_close));
}

}  // namespace

Json TaggedCallsGrammar(const CallSyntax& syntax, std::span<const Tool> tools, bool single_call) {
  Json calls = Calls(syntax, tools, single_call);
  if (syntax.lead.empty()) return calls;
  return SequenceFormat(OptionalFormat(TextFormat(syntax.lead)), calls);
}

Json TaggedAnswerGrammar(const CallSyntax& syntax, std::span<const Tool> tools) {
  if (!syntax.short_head.empty()) {
    // Every call has the short head. The tags that a model may leave out are then free text.
    CallSyntax shortened = syntax;
    shortened.head = std::exchange(shortened.short_head, "");
    shortened.tail = "";
    return TaggedAnswerGrammar(shortened, tools);
  }
  const Json head = Json::array({Trigger(syntax.head)});
  if (syntax.section_open.empty()) {
    return {{"type", "triggered_tags"}, {"triggers", head}, {"tags", CallTags(syntax, tools)}};
  }
  // The parser would read a call outside its section too.
  return {{"type", "triggered_tags"},
          {"triggers", Json::array({Trigger(syntax.section_open)})},
          {"tags", Json::array({Calls(syntax, tools, /*single_call=*/false)})},
          {"excludes", head}};
}

}  // namespace tandem
