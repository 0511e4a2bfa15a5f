#include "router/request/prepared_prompt.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "proto/sampling/row.h"
#include "router/request/chat_prompt.h"
#include "router/request/prompt_tokens.h"
#include "router/sampling/resolve_sampler.h"
#include "router/text/invalid.h"
#include "router/text/output/output_grammar.h"

namespace tandem {
namespace {

constexpr int kMaxStopStrings = 64;
constexpr size_t kMaxStopStringBytes = 4096;
constexpr int kMaxStopTokens = 1024;
constexpr int kMaxBadWords = 1024;
constexpr size_t kMaxBadWordBytes = 256;
constexpr size_t kMaxCacheSaltBytes = 1024;

absl::Status CheckFields(const v1::GenerateRequest& request) {
  const v1::Constraint& constraint = request.constraint();
  for (const auto& [field, bytes] : {std::pair{"json_schema", constraint.json_schema().size()},
                                     {"regex", constraint.regex().size()},
                                     {"grammar", constraint.grammar().size()}}) {
    if (bytes > GrammarSpec::kMaxBytes) {
      return Invalid(field, ": has ", bytes, " bytes; the limit is ", GrammarSpec::kMaxBytes);
    }
  }
  const v1::Logprobs& logprobs = request.logprobs();
  if (logprobs.top() > kMaxTopLogprobs) {
    return Invalid("logprobs.top is ", logprobs.top(), "; at most ", kMaxTopLogprobs, " are given");
  }
  if (logprobs.prompt_from() > 0 && !logprobs.prompt()) {
    return Invalid("logprobs.prompt_from needs logprobs.prompt");
  }
  if (request.cache_salt().size() > kMaxCacheSaltBytes) {
    return Invalid("cache_salt has ", request.cache_salt().size(), " bytes; the limit is ",
                   kMaxCacheSaltBytes);
  }
  const v1::Stopping& stopping = request.stopping();
  if (stopping.stop_strings_size() > kMaxStopStrings) {
    return Invalid("stop_strings has ", stopping.stop_strings_size(), " entries; the limit is ",
                   kMaxStopStrings);
  }
  for (const std::string& stop : stopping.stop_strings()) {
    if (stop.empty() || stop.size() > kMaxStopStringBytes) {
      return Invalid("stop_strings has one of ", stop.size(), " bytes; each must have 1 to ",
                     kMaxStopStringBytes);
    }
  }
  if (stopping.stop_tokens_size() > kMaxStopTokens) {
    return Invalid("stop_tokens has ", stopping.stop_tokens_size(), " entries; the limit is ",
                   kMaxStopTokens);
  }
  if (stopping.has_max_tokens() && request.resume_tokens_size() > stopping.max_tokens()) {
    return Invalid("resume_tokens has ", request.resume_tokens_size(), " tokens; max_tokens is ",
                   stopping.max_tokens());
  }
  if (stopping.has_max_tokens() && stopping.min_tokens() > stopping.max_tokens()) {
    return Invalid("min_tokens is ", stopping.min_tokens(), "; it must be at most max_tokens, ",
                   stopping.max_tokens());
  }
  return absl::OkStatus();
}

std::optional<GrammarSpec> GrammarOf(const v1::Constraint& constraint) {
  using Kind = GrammarSpec::Kind;
  if (constraint.has_json_schema()) return GrammarSpec{Kind::kJsonSchema, constraint.json_schema()};
  if (constraint.has_regex()) return GrammarSpec{Kind::kRegex, constraint.regex()};
  if (constraint.has_grammar()) return GrammarSpec{Kind::kEbnf, constraint.grammar()};
  return std::nullopt;
}

// Bans each word as the tokenizer spells it at the start of a text, and after a space.
absl::Status AddBadWords(const v1::Sampling& sampling, const ServedModel& model,
                         TokenRules& rules) {
  if (sampling.bad_words_size() > kMaxBadWords) {
    return Invalid("bad_words has ", sampling.bad_words_size(), " entries; the limit is ",
                   kMaxBadWords);
  }
  for (int i = 0; i < sampling.bad_words_size(); ++i) {
    const std::string& given = sampling.bad_words(i);
    if (given.empty() || given.size() > kMaxBadWordBytes) {
      return Invalid("bad_words[", i, "] has ", given.size(), " bytes; each must have 1 to ",
                     kMaxBadWordBytes);
    }
    const std::string_view stripped = absl::StripLeadingAsciiWhitespace(given);
    const std::string word(stripped.empty() ? given : stripped);
    for (const std::string& spelling : {word, " " + word}) {
      absl::StatusOr<std::vector<TokenId>> tokens = model.tokenizer->EncodeBareText(spelling);
      if (!tokens.ok()) return Invalid("bad_words[", i, "]: ", tokens.status().message());
      if (tokens->empty() || std::ranges::max(*tokens) >= model.vocab_size) {
        return Invalid("bad_words[", i, "] cannot be written in the model's tokens; leave it out");
      }
      rules.banned_sequences.push_back(*std::move(tokens));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<TokenRules> RulesOf(const v1::GenerateRequest& request, const ServedModel& model,
                                   const OutputDefaults& defaults, uint32_t min_tokens) {
  const v1::Sampling& sampling = request.sampling();
  TokenRules rules = defaults.rules;
  rules.vocab_size = model.vocab_size;
  RETURN_IF_ERROR(AddBadWords(sampling, model, rules));

  ASSIGN_OR_RETURN(rules.allowed,
                   model.CheckIds(sampling.allowed_token_ids(), "allowed_token_ids"));
  std::ranges::sort(rules.allowed);
  rules.allowed.erase(std::unique(rules.allowed.begin(), rules.allowed.end()), rules.allowed.end());
  rules.allowed.shrink_to_fit();

  // As in vLLM, the model's end tokens wait for min_tokens even with ignore_eos.
  if (min_tokens > 0) {
    for (const TokenId token : model.end_tokens) rules.early_bans.push_back({token, min_tokens});
    for (const TokenId token : request.stopping().stop_tokens()) {
      rules.early_bans.push_back({token, min_tokens});
    }
  }
  return rules;
}

absl::StatusOr<std::optional<uint32_t>> MaxTokens(const v1::Stopping& stopping,
                                                  const OutputDefaults& defaults,
                                                  size_t prompt_length) {
  if (stopping.has_max_tokens()) return stopping.max_tokens();
  if (!defaults.max_tokens && !defaults.max_length) return std::nullopt;
  if (!defaults.max_tokens && prompt_length >= *defaults.max_length) {
    return Invalid("prompt has ", prompt_length, " tokens, and the checkpoint's max_length is ",
                   *defaults.max_length, "; set max_tokens to go beyond that");
  }
  const uint32_t most =
      defaults.max_tokens ? *defaults.max_tokens : *defaults.max_length - prompt_length;
  return std::max(most, stopping.min_tokens());
}

// Fills in where the output ends, and which tokens it may not have.
absl::Status AddOutputRules(const v1::GenerateRequest& request, const ServedModel& model,
                            PreparedPrompt& prepared) {
  const OutputDefaults none;
  const OutputDefaults& defaults =
      SkipsCheckpointDefaults(request.sampling()) ? none : model.output_defaults;
  const v1::Stopping& stopping = request.stopping();
  std::vector<std::string> stops(stopping.stop_strings().begin(), stopping.stop_strings().end());
  if (stops.empty()) stops = defaults.stop_strings;
  prepared.stops = std::make_shared<StopTable>(std::move(stops));

  std::vector<TokenId>& end_tokens = prepared.end_tokens;
  ASSIGN_OR_RETURN(end_tokens, model.CheckIds(stopping.stop_tokens(), "stop_tokens"));
  if (!stopping.ignore_eos()) {
    end_tokens.insert(end_tokens.end(), model.end_tokens.begin(), model.end_tokens.end());
  }
  prepared.min_tokens = stopping.min_tokens() > 0 ? stopping.min_tokens() : defaults.min_tokens;
  ASSIGN_OR_RETURN(prepared.max_tokens, MaxTokens(stopping, defaults, prepared.tokens.size()));
  ASSIGN_OR_RETURN(TokenRules rules, RulesOf(request, model, defaults, prepared.min_tokens));
  prepared.rules = std::make_shared<TokenRules>(std::move(rules));
  return absl::OkStatus();
}

absl::Status CheckExpertsFrom(const v1::GenerateRequest& request, size_t prompt_length) {
  if (!request.has_routed_experts_from()) return absl::OkStatus();
  if (request.routed_experts_from() > prompt_length) {
    return Invalid("routed_experts_from is ", request.routed_experts_from(), "; the prompt has ",
                   prompt_length, " tokens");
  }
  // Experts come with rows, and without an output only a scored token has one.
  const v1::Logprobs& logprobs = request.logprobs();
  const bool scores = logprobs.prompt() && std::max(1U, logprobs.prompt_from()) < prompt_length;
  if (request.stopping().has_max_tokens() && request.stopping().max_tokens() == 0 && !scores) {
    return Invalid(
        "max_tokens is 0, so no token goes through the model and chooses experts; set it to 1");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::shared_ptr<const PreparedPrompt>> PreparedPrompt::Make(
    const v1::GenerateRequest& request, const ServedModel& model, uint32_t context_length) {
  RETURN_IF_ERROR(CheckFields(request));
  auto prepared = std::make_shared<PreparedPrompt>();
  ChatPrompt chat;
  if (request.has_chat()) {
    const ChatContext context = {.resumes = !request.resume_tokens().empty(),
                                 .wants_json = request.constraint().has_json_schema()};
    ASSIGN_OR_RETURN(chat, BuildChatPrompt(request.chat(), model, context));
    prepared->unix_time = chat.unix_time;
    prepared->starts_text = !request.chat().continue_final_message();
    prepared->plan = std::move(chat.output);
  }
  ASSIGN_OR_RETURN(prepared->tokens, PromptTokens(request, chat.text, model, context_length));
  if (request.logprobs().prompt_from() > prepared->tokens.size()) {
    return Invalid("logprobs.prompt_from is ", request.logprobs().prompt_from(),
                   "; the prompt has ", prepared->tokens.size(), " tokens");
  }
  RETURN_IF_ERROR(CheckExpertsFrom(request, prepared->tokens.size()));

  RETURN_IF_ERROR(AddOutputRules(request, model, *prepared));
  std::optional<GrammarSpec> constraint = GrammarOf(request.constraint());
  if (constraint) prepared->constraint_kind = constraint->kind;
  prepared->plan.constrained = constraint.has_value();
  ASSIGN_OR_RETURN(prepared->grammar, OutputGrammar(prepared->plan, std::move(constraint)));
  return prepared;
}

size_t PreparedPrompt::bytes() const {
  size_t bytes = sizeof(*this) + (tokens.size() + end_tokens.size()) * sizeof(TokenId);
  bytes += stops->bytes() + rules->bytes() + (grammar ? grammar->text.size() : 0);
  for (const Tool& tool : plan.tools) bytes += sizeof(tool) + tool.name.size() + tool.schema.size();
  return bytes;
}

}  // namespace tandem
