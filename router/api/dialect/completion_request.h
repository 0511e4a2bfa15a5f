#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "router/api/dialect/field_errors.h"
#include "router/api/dialect/json_field.h"
#include "router/request/trainer_defaults.h"
#include "tandem/v1/inference.pb.h"

namespace tandem {

// A tool of /v1/responses that the model sees as a plain function of another name or form.
struct ToolAlias {
  std::string name;
  std::string name_space;  // Empty for none.
  bool is_custom = false;  // It takes free text, which the function has as its argument "input".
};

// What a reply must contain, and in which form.
struct ReplyOptions {
  int choices_per_prompt = 1;
  bool stream = false;
  bool stream_usage = false;
  bool echo = false;
  bool logprobs = false;
  int top_logprobs = 0;
  bool sampled_logprobs = false;  // An output's are under the distribution that was sampled.
  bool token_ids = false;
  bool tokens_as_ids = false;          // Log probabilities spell a token as "token_id:123".
  std::optional<int> prompt_logprobs;  // The alternatives for each of the prompt's tokens.
  bool sampling_masks = false;
  bool routed_experts = false;
  bool weight_versions = false;
  std::string request_id;  // For /inference/v1/generate, whose reply repeats it.
  int64_t created = 0;     // Unix time.
  uint64_t seed = 0;
  // For /v1/responses: a JSON object of the settings that its reply repeats, and the aliases by the
  // names of their functions.
  absl::Cord repeated_json;
  std::map<std::string, ToolAlias, std::less<>> tool_aliases;
};

// A request to generate, whichever dialect it came in.
struct CompletionRequest {
  std::vector<v1::GenerateRequest> prompts;
  v1::GenerateRequest settings;  // The settings that all prompts share, to be merged into each.
  ReplyOptions reply;
  FieldNames field_names;
};

// What all choices share if the body does not give it.
struct RequestDefaults {
  int64_t unix_time = 0;
  uint64_t seed = 0;
  TrainerDefaults trainer;
};

inline constexpr size_t kMaxChoices = 2048;  // Over all prompts.

// Translates a body. `read_own` reads the prompts and the fields that only its dialect has, which
// `own_fields` names; then the settings that all dialects share are read. It checks types and what
// only HTTP has; the ranges of the settings are the router's to check. They stand in the body
// itself, or else in its member `settings_member`.
absl::StatusOr<CompletionRequest> ReadCompletionRequest(
    std::string_view body, const RequestDefaults& defaults,
    std::span<const std::string_view> own_fields,
    absl::FunctionRef<void(const JsonField& body, CompletionRequest& request)> read_own,
    std::string_view settings_member = "");

// Refuses the fields that need the choices of /v1/chat/completions, for a dialect without those.
void RefuseChoiceFields(const JsonField& body);

}  // namespace tandem
