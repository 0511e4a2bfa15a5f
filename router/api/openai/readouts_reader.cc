#include "router/api/openai/readouts_reader.h"

#include <algorithm>

#include "proto/sampling/row.h"
#include "router/api/dialect/chat_reader.h"

namespace tandem {
namespace {

void ReadPromptLogprobs(const JsonField& field, CompletionRequest& request) {
  const std::optional<int64_t> top = field.Integer(0, kMaxTopLogprobs);
  if (!top) return;
  if (request.reply.stream) field.Fail("cannot be combined with stream");
  request.reply.prompt_logprobs = *top;
  // One number serves the prompt and the output, and the writers leave out what is too much.
  v1::Logprobs& logprobs = *request.settings.mutable_logprobs();
  logprobs.set_top(std::max<uint32_t>(logprobs.top(), *top));
  logprobs.set_prompt(true);
  logprobs.set_ranks(true);
}

}  // namespace

void ReadReadouts(const JsonField& settings, const TrainerDefaults& defaults,
                  CompletionRequest& request) {
  ReplyOptions& reply = request.reply;
  reply.top_logprobs = request.settings.logprobs().top();
  reply.tokens_as_ids = settings["return_tokens_as_token_ids"].Bool().value_or(false);
  ReadPromptLogprobs(settings["prompt_logprobs"], request);

  const JsonField mode = settings["logprobs_mode"];
  reply.sampled_logprobs =
      mode.present()
          ? ReadOneOf(mode, {"raw_logprobs", "processed_logprobs"}) == "processed_logprobs"
          : defaults.sampled_logprobs;
  if (reply.logprobs && reply.sampled_logprobs) {
    request.settings.mutable_logprobs()->set_sampled(true);
  }

  reply.sampling_masks = settings["return_sampling_mask"].Bool().value_or(defaults.sampling_masks);
  if (reply.sampling_masks) request.settings.mutable_logprobs()->set_sampling_masks(true);

  reply.weight_versions |= settings["return_weight_versions"].Bool().value_or(false);

  // As in vLLM, a start alone asks for nothing.
  const uint32_t start = settings["routed_experts_prompt_start"].Uint32().value_or(0);
  reply.routed_experts = settings["return_routed_experts"].Bool().value_or(defaults.routed_experts);
  if (reply.routed_experts) request.settings.set_routed_experts_from(start);
}

}  // namespace tandem
