#include "router/sampling/grammar/schema_grammar.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "router/sampling/grammar/parameters_to_ebnf.h"
#include "router/sampling/grammar/schema_to_ebnf.h"

namespace tandem {

absl::StatusOr<std::string> SchemaGrammar::Add(const Json& schema, const Use& use) {
  absl::StatusOr<int> rule = Translate(schema, use);
  if (!rule.ok() && !use.strict) rule = Translate(Json::object(), use);
  if (rule.ok()) return JsonRules::Name(*rule);
  return absl::InvalidArgumentError(
      absl::StrCat(use.tool, use.tool.empty() ? "" : ": ", rule.status().message()));
}

absl::StatusOr<int> SchemaGrammar::Translate(const Json& schema, const Use& use) {
  using Faults = SchemaDocument::Faults;
  ASSIGN_OR_RETURN(SchemaDocument document,
                   SchemaDocument::Read(schema, use.strict ? Faults::kRefuse : Faults::kLeaveOut));
  // Arguments are an object, even where an early draft ignores `type` beside a $ref.
  Json& root = document.schemas.at("#");
  if (!use.tool.empty() && root.is_object()) root["type"] = "object";
  std::string serialized = document.Serialize();
  ASSIGN_OR_RETURN(const SchemaValidator validator, SchemaValidator::Load(serialized));
  if (use.strict) strict_schemas_[use.tool] = std::move(serialized);

  const auto translate = [&](bool counts_lengths) -> absl::StatusOr<int> {
    SchemaMerger merger(document, validator);
    SchemaTranslator translator(
        merger, rules_, use.gemma_notation ? GemmaNotation() : JsonNotation(), counts_lengths);
    ASSIGN_OR_RETURN(const int rule,
                     use.parameters != nullptr
                         ? ParametersToEbnf(*use.parameters, merger, translator, rules_)
                         : translator.Value({{"$ref", "#"}}, "#"));
    RETURN_IF_ERROR(translator.CheckRecursionEnds());
    return rule;
  };
  const absl::StatusOr<int> rule = translate(/*counts_lengths=*/true);
  return absl::IsAborted(rule.status()) ? translate(/*counts_lengths=*/false) : rule;
}

}  // namespace tandem
