#include "router/sampling/grammar/structural_tag.h"

#include <grammar_builder.h>
#include <grammar_functor.h>

#include <nlohmann/json.hpp>
#include <set>
#include <string>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "router/sampling/grammar/regex_to_ebnf.h"
#include "router/sampling/grammar/xgrammar_result.h"

// XGrammar parses each grammar in a tag on its own, so each tool would bring its own copy of the
// rules for strings and white space. Instead a schema is replaced by a stub, and once XGrammar has
// read the tag, each stub is pointed at its rule in one grammar that all the schemas share.

namespace tandem {
namespace {

std::string StubName(const std::string& rule) { return "tandem_stub_" + rule; }

absl::StatusOr<std::string> AddSchema(const Json& node, SchemaGrammar& schemas) {
  if (node.value("type", "json_schema") != "json_schema" || node.value("style", "json") != "json" ||
      node.contains("excludes") || node.value("any_order", false)) {
    return absl::InvalidArgumentError(
        "a schema in a tag supports neither style, excludes nor any_order");
  }
  return schemas.Add(node["json_schema"],
                     {.tool = node.value("tool", ""),
                      .strict = node.value("strict", true),
                      .parameters = node.contains("parameters") ? &node["parameters"] : nullptr,
                      .gemma_notation = node.value("gemma_notation", false)});
}

// Replaces regular expressions by their grammars, and schemas by stubs for the rules in `stubs`.
absl::Status TranslateFormats(Json& node, SchemaGrammar& schemas, std::set<std::string>& stubs) {
  if (node.contains("json_schema")) {
    ASSIGN_OR_RETURN(const std::string rule, AddSchema(node, schemas));
    stubs.insert(rule);
    const std::string stub = StubName(rule);
    node = {{"type", "grammar"},
            {"grammar", absl::StrCat("root ::= ", stub, "\n", stub, " ::= \"?\"\n")}};
  } else if (node.contains("pattern")) {
    ASSIGN_OR_RETURN(const std::string expression, RegexToEbnf(node["pattern"].get<std::string>()));
    node = {{"type", "grammar"}, {"grammar", absl::StrCat("root ::= ", expression, "\n")}};
  } else if (node.is_structured()) {
    for (Json& child : node) RETURN_IF_ERROR(TranslateFormats(child, schemas, stubs));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<xgrammar::Grammar> StructuralTagGrammar(Json tag, SchemaGrammar& schemas) {
  std::set<std::string> stubs;
  RETURN_IF_ERROR(TranslateFormats(tag, schemas, stubs));
  ASSIGN_OR_RETURN(xgrammar::Grammar outline,
                   Unwrap(xgrammar::Grammar::FromStructuralTag(tag.dump())));
  if (stubs.empty()) return outline;

  const xgrammar::Grammar shared = xgrammar::Grammar::FromEBNF(schemas.Ebnf("any"));
  const xgrammar::GrammarBuilder shared_rules(shared);
  xgrammar::GrammarBuilder builder(outline);
  const int first_shared = builder.NumRules();  // Added rules keep their order, not their names.
  xgrammar::SubGrammarAdder::Apply(&builder, shared);
  for (const std::string& rule : stubs) {
    // XGrammar reads equal formats once, so only a client's own grammar can repeat the name.
    if (builder.GetRuleId(StubName(rule) + "_1") >= 0) {
      return absl::InvalidArgumentError(
          absl::StrCat("the name ", StubName(rule), " is reserved; rename that rule"));
    }
    const int target = builder.AddRuleRef(first_shared + shared_rules.GetRuleId(rule));
    builder.UpdateRuleBody(StubName(rule), builder.AddChoices({builder.AddSequence({target})}));
  }
  return builder.Get(outline->GetRootRuleId());
}

}  // namespace tandem
