#include "router/text/output/output_grammar.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "router/text/output/channel_splitter.h"

namespace tandem {
namespace {

Json SchemaFormat(const Json& schema) { return {{"type", "json_schema"}, {"json_schema", schema}}; }

absl::StatusOr<Json> ConstraintFormat(const GrammarSpec& constraint) {
  switch (constraint.kind) {
    case GrammarSpec::Kind::kJsonSchema: {
      ASSIGN_OR_RETURN(const Json schema, ParseJson(constraint.text, "json_schema"));
      return SchemaFormat(schema);
    }
    case GrammarSpec::Kind::kRegex:
      return RegexFormat(constraint.text);
    case GrammarSpec::Kind::kEbnf:
      return Json{{"type", "grammar"}, {"grammar", constraint.text}};
    case GrammarSpec::Kind::kStructuralTag:
      break;
  }
  return absl::InternalError("a request's constraint cannot be a structural tag");
}

// When the model decides whether to call, only a strict tool keeps its schema.
std::vector<Tool> KeepOnlyStrictSchemas(std::vector<Tool> tools) {
  for (Tool& tool : tools) {
    if (!tool.strict) tool.schema = R"({"type":"object","additionalProperties":true})";
  }
  return tools;
}

Json TextWithout(const Json& excluded) { return {{"type", "any_text"}, {"excludes", excluded}}; }

// The reasoning from where the output begins, and what leads from it to the rest of the reply.
Json Thought(const Framing& framing, bool with_opening) {
  const std::string_view open = with_opening ? framing.think_open : "";
  if (framing.has_channels) {
    return SequenceFormat(
        TagFormat(open, TextWithout(Json::array({kHarmonyStart})), framing.think_close),
        TextFormat(absl::StrCat(kHarmonyStart, kHarmonyRole)));
  }
  Json thought = SequenceFormat(
      TagFormat(open, {{"type", "any_text"}}, framing.think_close),
      framing.frames_answer() ? TextFormat(framing.answer_open) : RegexFormat(R"(\n{0,2})"));
  if (!with_opening || framing.lead.empty()) return thought;
  return SequenceFormat(OptionalFormat(TextFormat(framing.lead)), thought);
}

Json AfterReasoning(const OutputPlan& plan, const Json& answer) {
  if (plan.reasoning == Reasoning::kNone) return answer;
  const bool optional = plan.reasoning == Reasoning::kPossible;
  const Json thought = Thought(*plan.framing, /*with_opening=*/optional);
  return SequenceFormat(optional ? OptionalFormat(thought) : thought, answer);
}

// An answer that is calls of `tools` and no text. With channels, a call ends the reply.
Json OnlyCalls(const OutputPlan& plan, const std::vector<Tool>& tools) {
  Json calls = plan.calls->CallsGrammar(tools, plan.single_call || plan.framing->has_channels);
  if (!plan.framing->frames_answer()) return calls;
  return TagFormat(plan.framing->answer_close, calls, plan.framing->reply_close);
}

// An answer that is either `text` or, if there are tools, calls.
Json TextOrCalls(const OutputPlan& plan, Json text) {
  const Framing& framing = *plan.framing;
  if (framing.frames_answer()) {
    text =
        SequenceFormat(text, TextFormat(absl::StrCat(framing.answer_close, framing.reply_close)));
  }
  if (framing.has_channels && plan.reasoning != Reasoning::kNone) {
    text = SequenceFormat(TextFormat(kHarmonyFinal), text);
  }
  if (!plan.calls) return text;
  return EitherFormat(text, OnlyCalls(plan, KeepOnlyStrictSchemas(plan.tools)));
}

// Any answer whose calls of strict tools follow their schemas.
Json AnyAnswer(const OutputPlan& plan) {
  if (!plan.framing->has_channels) {
    return plan.calls->AnswerGrammar(KeepOnlyStrictSchemas(plan.tools));
  }
  return TextOrCalls(plan, TextWithout(Json::array({kHarmonyStart, kHarmonyChannel, kHarmonyEnd})));
}

}  // namespace

absl::StatusOr<std::optional<GrammarSpec>> OutputGrammar(const OutputPlan& plan,
                                                         std::optional<GrammarSpec> constraint) {
  Json answer;
  if (plan.call_required) {
    if (constraint) {
      return absl::InvalidArgumentError(
          "constraint conflicts with tool_choice, which requires a call; drop one of them");
    }
    answer = OnlyCalls(plan, plan.tools);
  } else if (constraint) {
    const Framing& framing = *plan.framing;
    if (!plan.calls && !framing.frames_answer() && plan.reasoning != Reasoning::kPossible) {
      if (plan.reasoning != Reasoning::kNone) constraint->after = framing.think_close;
      return constraint;
    }
    ASSIGN_OR_RETURN(Json text, ConstraintFormat(*constraint));
    answer = TextOrCalls(plan, std::move(text));
  } else if (std::ranges::any_of(plan.tools, &Tool::strict)) {
    answer = AnyAnswer(plan);
  } else {
    return std::nullopt;
  }
  const Json tag = {{"type", "structural_tag"}, {"format", AfterReasoning(plan, answer)}};
  return GrammarSpec{.kind = GrammarSpec::Kind::kStructuralTag,
                     .text = tag.dump(-1, ' ', false, Json::error_handler_t::replace)};
}

absl::Status BlameConstraint(const absl::Status& error, GrammarSpec::Kind constraint,
                             bool has_tools) {
  std::string_view message = error.message();
  if (!absl::ConsumePrefix(&message, "tools:")) return error;
  const std::string_view field = constraint == GrammarSpec::Kind::kJsonSchema ? "json_schema"
                                 : constraint == GrammarSpec::Kind::kRegex    ? "regex"
                                                                              : "grammar";
  return {error.code(), absl::StrCat(field, has_tools ? " or tools:" : ":", message)};
}

Json ArgumentsFormat(const Tool& tool) {
  Json format = SchemaFormat(ParseJson(tool.schema, tool.name).value_or(Json()));
  format["tool"] = tool.name;
  format["strict"] = tool.strict;
  return format;
}

Json TextFormat(std::string_view text) { return {{"type", "const_string"}, {"value", text}}; }

Json RegexFormat(std::string_view pattern) { return {{"type", "regex"}, {"pattern", pattern}}; }

Json TagFormat(std::string_view begin, const Json& content, std::string_view end) {
  return {{"type", "tag"}, {"begin", begin}, {"content", content}, {"end", end}};
}

Json SequenceFormat(const Json& first, const Json& second) {
  return {{"type", "sequence"}, {"elements", Json::array({first, second})}};
}

Json OptionalFormat(const Json& content) { return {{"type", "optional"}, {"content", content}}; }

Json EitherFormat(const Json& first, const Json& second) {
  return {{"type", "or"}, {"elements", Json::array({first, second})}};
}

}  // namespace tandem
