#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "router/api/openai/errors.h"
#include "tandem/v1/inference.pb.h"

namespace tandem {

enum class CompletionKind {
  kChat,  // /v1/chat/completions
  kText,  // /v1/completions
};

// What a reply must contain, and in which form.
struct ReplyOptions {
  CompletionKind kind = CompletionKind::kChat;
  int choices_per_prompt = 1;
  bool stream = false;
  bool stream_usage = false;
  bool echo = false;
  bool logprobs = false;
  bool token_ids = false;
  int64_t created = 0;  // Unix time.
  uint64_t seed = 0;
};

struct CompletionRequest {
  std::vector<v1::GenerateRequest> prompts;
  v1::GenerateRequest settings;  // The settings that all prompts share, to be merged into each.
  ReplyOptions reply;
  FieldNames field_names;
};

// Translates a body in OpenAI's form. It checks types and what only HTTP has; the ranges of the
// settings are the router's to check. `now` and `random_seed` fill what all choices must share.
absl::StatusOr<CompletionRequest> ReadCompletionRequest(CompletionKind kind, std::string_view body,
                                                        int64_t now, uint64_t random_seed);

}  // namespace tandem
