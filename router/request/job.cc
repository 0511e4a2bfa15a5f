#include "router/request/job.h"

#include <map>
#include <random>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "proto/fingerprint.h"
#include "proto/wire.h"
#include "router/request/drafting/ngram_drafter.h"
#include "router/sampling/resolve_sampler.h"
#include "router/text/invalid.h"
#include "router/text/output/output_grammar.h"

namespace tandem {
namespace {

// Below 2^53, so that it survives a trip through JSON.
uint64_t RandomSeed() {
  std::random_device device;
  return std::uniform_int_distribution<uint64_t>(0, (uint64_t{1} << 53) - 1)(device);
}

}  // namespace

absl::StatusOr<Job> Job::Prepare(const v1::GenerateRequest& request,
                                 std::shared_ptr<const PreparedPrompt> prepared, uint32_t choice,
                                 const ServedModel& model) {
  const std::span<const TokenId> prompt = prepared->tokens;
  const v1::Sampling& sampling = request.sampling();
  v1::GenerateResponse first;
  first.set_seed(sampling.has_seed() ? sampling.seed() : RandomSeed());
  if (prepared->unix_time) first.set_unix_time(*prepared->unix_time);
  ASSIGN_OR_RETURN(std::unique_ptr<Sampler> sampler,
                   ResolveSampler(sampling, model.sampling_defaults, {first.seed(), choice, prompt},
                                  model.vocab_size));
  if (request.resume_tokens_size() > 0 && !sampling.has_seed() &&
      sampler->state().settings().temperature > 0) {
    return Invalid("resume_tokens needs the seed that drew them, which the first response gave");
  }
  ASSIGN_OR_RETURN(std::vector<TokenId> resume_tokens,
                   model.CheckIds(request.resume_tokens(), "resume_tokens"));
  const v1::Stopping& stopping = request.stopping();
  const OutputPlan& plan = prepared->plan;
  Completion completion(
      *model.tokenizer, plan,
      {.starts_text = prepared->starts_text,
       .keep_special = request.keep_special_tokens(),
       .stops = prepared->stops,
       .keep_stop = stopping.include_stop_string(),
       .min_tokens = prepared->min_tokens,
       .end_tokens = prepared->end_tokens,
       .call_id_seed = plan.calls ? CallIdSeed(first.seed(), choice, prompt) : 0});

  Job job = {.prepared = std::move(prepared),
             .prompt = prompt,
             .resume_tokens = std::move(resume_tokens),
             .sampler = std::move(sampler),
             .completion = std::move(completion),
             .required_fingerprint = std::string(FingerprintWithoutAdapter(request.fingerprint())),
             .allow_other_class = request.allow_other_class(),
             .first_response = std::move(first)};
  if (job.prepared->grammar) job.grammar = &*job.prepared->grammar;
  if (!job.grammar && !job.prepared->rules->empty()) job.Constrain(nullptr);
  if (request.has_speculate()) {
    job.speculation = request.speculate() ? v1::SPECULATION_ALWAYS : v1::SPECULATION_UNSPECIFIED;
  }
  if (model.options.ngram_drafts && job.speculation != v1::SPECULATION_UNSPECIFIED) {
    job.drafts.Add(std::make_shared<NgramDrafter>(job.prompt));
  }
  if (const auto found = request.predictions().find(choice); found != request.predictions().end()) {
    ASSIGN_OR_RETURN(
        std::vector<TokenId> expected,
        model.CheckIds(found->second.ids(), absl::StrCat("predictions[", choice, "]")));
    expected.insert(expected.begin(), job.resume_tokens.begin(), job.resume_tokens.end());
    job.prediction = Prediction(std::move(expected));
  }
  job.max_tokens = job.prepared->max_tokens;
  job.readouts = Readouts(request, job.prompt.size(), job.sampler->state().settings(),
                          /*is_masked=*/job.grammar != nullptr || job.constrained != nullptr);
  if (request.has_logprobs()) job.top_logprobs = request.logprobs().top();
  // A client that resumes has had the prompt's scores: they come before the first token.
  const bool scores = request.logprobs().prompt() && job.resume_tokens.empty();
  job.first_scored = scores ? std::max(1U, request.logprobs().prompt_from()) : job.prompt.size();
  return job;
}

size_t Job::bytes() const {
  // Generous estimates for the hash tables of the penalties and of the n-gram drafter.
  constexpr size_t kPenaltyBytesPerToken = 64;
  constexpr size_t kNgramBytesPerToken = 200;
  const SamplingSettings& settings = sampler->state().settings();
  const bool counts_prompt = settings.penalties.include_prompt && settings.penalties.repeat != 1;
  // A request that always speculates may be given an n-gram drafter later.
  const bool indexes_prompt = !drafts.empty() || speculation == v1::SPECULATION_ALWAYS;
  const size_t per_token =
      (counts_prompt ? kPenaltyBytesPerToken : 0) + (indexes_prompt ? kNgramBytesPerToken : 0);
  size_t bytes = sizeof(*this) + prompt.size() * per_token;
  bytes += settings.logit_bias.size() * sizeof(LogitBias);
  bytes += (resume_tokens.size() + prepared->end_tokens.size()) * sizeof(TokenId);
  // Each parser of calls, the answer's and the reasoning's, has its own copy of the tools.
  const size_t parsers = prepared->plan.reasoning == Reasoning::kNone ? 1 : 2;
  for (const Tool& tool : prepared->plan.tools) {
    bytes += parsers * (sizeof(tool) + tool.name.size() + tool.schema.size());
  }
  return bytes;
}

void Job::Constrain(std::unique_ptr<GrammarState> state) {
  if (state) {
    if (auto schemas = state->strict_schemas()) {
      completion.CheckAtEnd(OutputCheck(std::move(schemas), prepared->plan));
    }
    state = completion.markers().AllowIn(std::move(state));
  }
  state = ApplyTokenRules(prepared->rules, std::move(state));
  constrained = std::make_shared<ConstrainedSampler>(sampler->Clone(), std::move(state));
  sampler = constrained;
}

absl::Status Job::GrammarError(const absl::Status& error) const {
  if (!prepared->constraint_kind) return error;
  return BlameConstraint(error, *prepared->constraint_kind, prepared->plan.calls != nullptr);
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
    if (constrained && !constrained->status().ok()) return constrained->status();
    if (const absl::Status status = sampler->CommitToken({token}, {}); !status.ok()) {
      return Invalid("resume_tokens[", index, "]: ", status.message());
    }
    replayed.Clear();
    RETURN_IF_ERROR(
        completion.Add(token, {sampler->grammar_is_complete(), index + 1 == max_tokens}, replayed));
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
