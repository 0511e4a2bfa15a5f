#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "router/request/completion.h"
#include "router/request/drafting/draft_feed.h"
#include "router/request/prediction.h"
#include "router/request/prepared_prompt.h"
#include "router/request/readouts.h"
#include "router/request/served_model.h"
#include "router/sampling/constrained_sampler.h"
#include "tandem/v1/inference.pb.h"
#include "tandem/v1/worker.pb.h"

namespace tandem {

// One choice of a request, with every default resolved. Making one is slow work, done off the
// serving threads.
struct Job {
  // `prepared` was made from `request`. What it covers is not read again, and may have been
  // cleared: the prompt, the constraint, stop_strings, stop_tokens, bad_words and
  // allowed_token_ids.
  static absl::StatusOr<Job> Prepare(const v1::GenerateRequest& request,
                                     std::shared_ptr<const PreparedPrompt> prepared,
                                     uint32_t choice, const ServedModel& model);

  // About how much memory this holds before any output, beside what `prepared` does.
  size_t bytes() const;

  // Wraps the sampler in the compiled `grammar`, and in the request's token rules.
  void Constrain(std::unique_ptr<GrammarState> state);
  // An error from compiling `grammar`, with the field that caused it.
  absl::Status GrammarError(const absl::Status& error) const;
  // Replays resume_tokens through the sampler, the grammar and the completion. Call it after
  // Constrain.
  absl::Status Resume();

  std::shared_ptr<const PreparedPrompt> prepared;
  std::span<const TokenId> prompt;  // In `prepared`.
  std::vector<TokenId> resume_tokens;
  std::shared_ptr<Sampler> sampler;
  Completion completion;
  const GrammarSpec* grammar = nullptr;             // In `prepared`, if there is one to compile.
  std::shared_ptr<ConstrainedSampler> constrained;  // The sampler, if it masks tokens.
  std::optional<uint32_t> max_tokens;
  std::optional<int> top_logprobs;
  int first_scored = 0;  // Prompt positions from here on get log probabilities.
  Readouts readouts;
  std::shared_ptr<const v1::ModelVersion> adapter;  // Null for the base model.
  std::string cache_salt;                           // A digest of the request's, or empty.
  std::string required_fingerprint;                 // Without the adapter's part.
  bool allow_other_class = false;
  v1::Speculation speculation = v1::SPECULATION_AUTO;
  DraftFeed drafts;
  Prediction prediction;
  std::vector<uint64_t> prompt_marks;  // Hashes of the prompt's prefixes, for placement.

  // What the first response starts from. It has a finish reason if resume_tokens were the whole
  // output.
  v1::GenerateResponse first_response;
  // Mirostat's mu cannot be replayed without logits. This state follows the worker's scores of
  // resume_tokens, for which a constrained request also needs their masks.
  std::optional<PolicyState> rescoring;
  v1::StepOrder rescoring_masks;
};

}  // namespace tandem
