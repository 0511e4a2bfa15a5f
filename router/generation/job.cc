#include "router/generation/job.h"

#include <map>
#include <random>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "proto/wire.h"
#include "router/generation/chat_prompt.h"
#include "router/generation/drafting/ngram_drafter.h"
#include "router/sampling/resolve_sampler.h"
#include "router/text/invalid.h"
#include "router/text/output/output_grammar.h"

namespace tandem {
namespace {

constexpr int kMaxStopStrings = 64;
constexpr size_t kMaxStopStringBytes = 4096;
constexpr int kMaxStopTokens = 1024;

absl::Status CheckFields(const v1::GenerateRequest& request, const ServedModel& model) {
  if (!request.model().empty() && request.model() != model.options.name) {
    return absl::NotFoundError(absl::StrCat("model is \"", request.model().substr(0, 200),
                                            "\"; this server has \"", model.options.name, "\""));
  }
  const v1::Logprobs& logprobs = request.logprobs();
  if (logprobs.top() > kMaxTopLogprobs) {
    return Invalid("logprobs.top is ", logprobs.top(), "; at most ", kMaxTopLogprobs, " are given");
  }
  if (logprobs.prompt_from() > 0 && !logprobs.prompt()) {
    return Invalid("logprobs.prompt_from needs logprobs.prompt");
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
  return absl::OkStatus();
}

absl::StatusOr<std::vector<TokenId>> RawPrompt(const v1::GenerateRequest& request,
                                               const ServedModel& model) {
  if (request.has_text()) return model.tokenizer->EncodeText(request.text());
  if (request.has_tokens()) return model.CheckIds(request.tokens().ids(), "tokens.ids");
  return Invalid("the request has no prompt: set text, tokens or chat");
}

absl::Status CheckPrompt(const std::vector<TokenId>& prompt, const v1::GenerateRequest& request,
                         const ServedModel& model) {
  if (prompt.empty()) return Invalid("prompt has no tokens");
  if (const TokenId highest = std::ranges::max(prompt); highest >= model.vocab_size) {
    return Invalid("prompt has token ", highest, ", which only the tokenizer knows; the model has ",
                   model.vocab_size, " tokens");
  }
  if (request.logprobs().prompt_from() > prompt.size()) {
    return Invalid("logprobs.prompt_from is ", request.logprobs().prompt_from(),
                   "; the prompt has ", prompt.size(), " tokens");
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

// Below 2^53, so that it survives a trip through JSON.
uint64_t RandomSeed() {
  std::random_device device;
  return std::uniform_int_distribution<uint64_t>(0, (uint64_t{1} << 53) - 1)(device);
}

}  // namespace

absl::StatusOr<Job> Job::Prepare(const v1::GenerateRequest& request, const ServedModel& model) {
  RETURN_IF_ERROR(CheckFields(request, model));
  v1::GenerateResponse first;
  std::vector<TokenId> prompt;
  OutputPlan plan;
  if (request.has_chat()) {
    ASSIGN_OR_RETURN(ChatPrompt chat, BuildChatPrompt(request.chat(), model));
    prompt = std::move(chat.tokens);
    plan = std::move(chat.output);
    first.set_unix_time(chat.unix_time);
  } else {
    ASSIGN_OR_RETURN(prompt, RawPrompt(request, model));
  }
  RETURN_IF_ERROR(CheckPrompt(prompt, request, model));

  const v1::Sampling& sampling = request.sampling();
  first.set_seed(sampling.has_seed() ? sampling.seed() : RandomSeed());
  ASSIGN_OR_RETURN(std::unique_ptr<Sampler> sampler,
                   ResolveSampler(sampling, model.sampling_defaults,
                                  {first.seed(), request.choice(), prompt}, model.vocab_size));
  if (request.resume_tokens_size() > 0 && !sampling.has_seed() &&
      sampler->state().settings().temperature > 0) {
    return Invalid("resume_tokens needs the seed that drew them, which the first response gave");
  }
  ASSIGN_OR_RETURN(std::vector<TokenId> resume_tokens,
                   model.CheckIds(request.resume_tokens(), "resume_tokens"));
  const v1::Stopping& stopping = request.stopping();
  ASSIGN_OR_RETURN(std::vector<TokenId> end_tokens,
                   model.CheckIds(stopping.stop_tokens(), "stop_tokens"));
  if (!stopping.ignore_eos()) {
    end_tokens.insert(end_tokens.end(), model.end_tokens.begin(), model.end_tokens.end());
  }
  Completion completion(
      *model.tokenizer, plan,
      {.starts_text = request.has_chat() && !request.chat().continue_final_message(),
       .stop_strings = {stopping.stop_strings().begin(), stopping.stop_strings().end()},
       .end_tokens = std::move(end_tokens),
       .call_id_seed = plan.calls ? CallIdSeed(first.seed(), request.choice(), prompt) : 0});
  const std::optional<GrammarSpec> constraint = GrammarOf(request.constraint());
  ASSIGN_OR_RETURN(std::optional<GrammarSpec> grammar, OutputGrammar(plan, constraint));

  Job job = {.prompt = std::move(prompt),
             .resume_tokens = std::move(resume_tokens),
             .sampler = std::move(sampler),
             .completion = std::move(completion),
             .grammar = std::move(grammar),
             .has_tools = plan.calls != nullptr,
             .required_fingerprint = request.fingerprint(),
             .first_response = std::move(first)};
  if (request.has_speculate()) {
    job.speculation = request.speculate() ? v1::SPECULATION_ALWAYS : v1::SPECULATION_UNSPECIFIED;
  }
  if (model.options.ngram_drafts && job.speculation != v1::SPECULATION_UNSPECIFIED) {
    job.drafts.Add(std::make_shared<NgramDrafter>(job.prompt));
  }
  if (constraint) job.constraint_kind = constraint->kind;
  if (stopping.has_max_tokens()) job.max_tokens = stopping.max_tokens();
  if (request.has_logprobs()) job.top_logprobs = request.logprobs().top();
  // A client that resumes has had the prompt's scores: they come before the first token.
  const bool scores = request.logprobs().prompt() && job.resume_tokens.empty();
  job.first_scored = scores ? std::max(1U, request.logprobs().prompt_from()) : job.prompt.size();
  return job;
}

void Job::Constrain(std::unique_ptr<GrammarState> state) {
  state = completion.markers().AllowIn(std::move(state));
  sampler = constrained = std::make_shared<ConstrainedSampler>(sampler->Clone(), std::move(state));
}

absl::Status Job::GrammarError(const absl::Status& error) const {
  return constraint_kind ? BlameConstraint(error, *constraint_kind, has_tools) : error;
}

absl::Status Job::Resume() {
  if (!resume_tokens.empty() && sampler->state().settings().mirostat) rescoring = sampler->state();
  std::map<std::string, v1::Mask> masks;  // Many positions share one.
  v1::GenerateResponse replayed;
  for (uint32_t index = 0; index < resume_tokens.size(); ++index) {
    if (replayed.finish_reason() != v1::FINISH_REASON_UNSPECIFIED) {
      return Invalid("resume_tokens has ", resume_tokens.size(),
                     " tokens, but the completion ends after ", index);
    }
    if (rescoring && constrained) masks[MaskToWire(constrained->NextMask())].add_indices(index);
    const TokenId token = resume_tokens[index];
    if (const absl::Status status = sampler->CommitToken({token}, {}); !status.ok()) {
      return Invalid("resume_tokens[", index, "]: ", status.message());
    }
    replayed.Clear();
    completion.Add(token, {sampler->grammar_is_complete(), index + 1 == max_tokens}, replayed);
  }
  first_response.set_finish_reason(replayed.finish_reason());
  if (replayed.has_stop_token()) first_response.set_stop_token(replayed.stop_token());
  if (replayed.has_stop_string()) first_response.set_stop_string(replayed.stop_string());
  for (auto& [words, mask] : masks) {
    mask.set_words(words);
    *rescoring_masks.add_masks() = std::move(mask);
  }
  return absl::OkStatus();
}

}  // namespace tandem
