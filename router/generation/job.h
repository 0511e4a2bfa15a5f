#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "router/generation/completion.h"
#include "router/generation/drafting/draft_feed.h"
#include "router/generation/served_model.h"
#include "router/sampling/constrained_sampler.h"
#include "tandem/v1/inference.pb.h"
#include "tandem/v1/worker.pb.h"

namespace tandem {

// A request that has been checked and tokenized, with every default resolved. Making one is slow
// work, done off the serving threads.
struct Job {
  // All but the limits that depend on a replica are checked here.
  static absl::StatusOr<Job> Prepare(const v1::GenerateRequest& request, const ServedModel& model);

  // Wraps the sampler in the compiled `grammar`.
  void Constrain(std::unique_ptr<GrammarState> state);
  // An error from compiling `grammar`, with the field that caused it.
  absl::Status GrammarError(const absl::Status& error) const;
  // Replays resume_tokens through the sampler, the grammar and the completion. It comes last.
  absl::Status Resume();

  std::vector<TokenId> prompt;
  std::vector<TokenId> resume_tokens;
  std::shared_ptr<Sampler> sampler;
  Completion completion;
  std::optional<GrammarSpec> grammar;
  std::optional<GrammarSpec::Kind> constraint_kind;  // Of the request's own part in `grammar`.
  bool has_tools = false;
  std::shared_ptr<ConstrainedSampler> constrained;  // The sampler, once it has the grammar.
  std::optional<uint32_t> max_tokens;
  std::optional<int> top_logprobs;
  int first_scored = 0;  // Prompt positions from here on get log probabilities.
  std::string required_fingerprint;
  v1::Speculation speculation = v1::SPECULATION_AUTO;
  DraftFeed drafts;
  std::vector<uint64_t> prompt_marks;

  // What the first response starts from. It has a finish reason if resume_tokens were the whole
  // output.
  v1::GenerateResponse first_response;
  // Mirostat's mu cannot be replayed without logits. This state follows the worker's scores of
  // resume_tokens, for which a constrained request also needs their masks.
  std::optional<PolicyState> rescoring;
  v1::StepOrder rescoring_masks;
};

}  // namespace tandem
