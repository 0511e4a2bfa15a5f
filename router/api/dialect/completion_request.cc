#include "router/api/dialect/completion_request.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "router/api/dialect/foreign_fields.h"
#include "router/api/dialect/settings_reader.h"

namespace tandem {
namespace {

// The HTTP names of those of inference.proto's fields that most requests spell alike.
FieldNames UsualFieldNames() {
  FieldNames names = {{"prompt", "messages"},
                      {"tokens.ids", "prompt"},
                      {"mirostat.tau", "mirostat_tau"},
                      {"mirostat.eta", "mirostat_eta"},
                      {"stop_strings", "stop"},
                      {"stop_tokens", "stop_token_ids"},
                      {"logprobs.top", "top_logprobs"},
                      {"template_args_json", "chat_template_kwargs"},
                      {"logprobs.sampling_masks", "return_sampling_mask"},
                      {"routed_experts_from", "routed_experts_prompt_start"},
                      {"predictions", "predicted_token_ids"},
                      {"tools_json", "tools"},
                      {"tool_choice.mode", "tool_choice"},
                      {"tool_choice.name", "tool_choice.function.name"},
                      {"arguments_json", "function.arguments"}};

  for (const char* name : {"model",
                           "messages",
                           "tools",
                           "tool_choice",
                           "continue_final_message",
                           "unix_time",
                           "temperature",
                           "top_k",
                           "top_p",
                           "min_p",
                           "seed",
                           "repeat_penalty",
                           "repeat_last_n",
                           "frequency_penalty",
                           "presence_penalty",
                           "logit_bias",
                           "mirostat",
                           "max_tokens",
                           "json_schema",
                           "regex",
                           "grammar",
                           "resume_tokens",
                           "speculate",
                           "min_tokens",
                           "bad_words",
                           "allowed_token_ids",
                           "add_generation_prompt",
                           "add_special_tokens",
                           "truncate_prompt_tokens",
                           "allow_other_class",
                           "cache_salt",
                           "fingerprint"}) {
    names[name] = name;
  }
  return names;
}

// There is a list of ids for each of the reply's choices, in their order.
void ReadPredictions(const JsonField& field, CompletionRequest& request) {
  const int each = request.reply.choices_per_prompt;
  const size_t choices = request.prompts.size() * each;
  if (field.present() && (!field.json().is_array() || field.json().size() != choices)) {
    return field.Expected(absl::StrCat("a list of ", choices, " lists of token ids, one a choice"));
  }
  size_t choice = 0;
  field.ForEachItem([&](const JsonField& ids) {
    auto& predictions = *request.prompts[choice / each].mutable_predictions();
    ReadTokenIds(ids, *predictions[choice++ % each].mutable_ids());
  });
}

absl::Status CheckChoices(const CompletionRequest& request) {
  const size_t choices = request.prompts.size() * request.reply.choices_per_prompt;
  if (choices > kMaxChoices) {
    return FieldError("n", absl::StrCat("and the prompts make ", choices, " choices; the limit is ",
                                        kMaxChoices, ", so split the request"));
  }
  if (!request.settings.resume_tokens().empty() && (choices > 1 || request.reply.echo)) {
    return FieldError("resume_tokens", "needs one prompt, n of 1 and no echo");
  }
  if (request.reply.prompt_logprobs && !request.settings.resume_tokens().empty()) {
    return FieldError("prompt_logprobs", "cannot be combined with resume_tokens");
  }
  if (request.settings.has_truncate_prompt_tokens() && request.reply.echo) {
    return FieldError("truncate_prompt_tokens", "cannot be combined with echo");
  }
  return absl::OkStatus();
}

// Gives all choices one seed and one time. A resumed request must bring those that it began with,
// and the router refuses it if one that matters is missing.
void FillDefaults(const RequestDefaults& defaults, CompletionRequest& request) {
  v1::Sampling& sampling = *request.settings.mutable_sampling();
  request.reply.created = defaults.unix_time;
  request.reply.seed = sampling.has_seed() ? sampling.seed() : defaults.seed;
  if (!request.settings.resume_tokens().empty()) return;
  sampling.set_seed(request.reply.seed);
  for (v1::GenerateRequest& prompt : request.prompts) {
    if (prompt.has_chat() && !prompt.chat().has_unix_time()) {
      prompt.mutable_chat()->set_unix_time(defaults.unix_time);
    }
  }
}

}  // namespace

absl::StatusOr<CompletionRequest> ReadCompletionRequest(
    std::string_view body, const RequestDefaults& defaults,
    std::span<const std::string_view> own_fields,
    absl::FunctionRef<void(const JsonField& body, CompletionRequest& request)> read_own,
    std::string_view settings_member) {
  ASSIGN_OR_RETURN(const Json json, ParseBody(body));
  absl::Status error;
  const JsonField root(json, error);
  const JsonField settings = settings_member.empty() ? root : root[settings_member];
  CompletionRequest request{.field_names = UsualFieldNames()};
  if (settings_member.empty()) {
    RefuseForeignFields(root, own_fields);
  } else {
    RefuseSettingsOutside(settings_member, root, own_fields);
    RefuseForeignFields(settings, /*own_fields=*/{});
    for (auto& [field, name] : request.field_names) {
      if (std::ranges::count(own_fields, name) == 0) name = settings[name].path();
    }
  }
  RETURN_IF_ERROR(error);
  request.reply.stream = root["stream"].Bool().value_or(false);
  request.reply.token_ids = root["return_token_ids"].Bool().value_or(false);
  read_own(root, request);
  ReadSettings(settings, request.settings, request.field_names);
  ReadPredictions(settings["predicted_token_ids"], request);
  RETURN_IF_ERROR(error);
  RETURN_IF_ERROR(CheckChoices(request));
  FillDefaults(defaults, request);
  return request;
}

void RefuseChoiceFields(const JsonField& body) {
  constexpr std::string_view kAdvice = "use /v1/chat/completions for it";
  body["n"].Unsupported(kAdvice, 1);
  body["best_of"].Unsupported(kAdvice, 1);
  body["logprobs"].Unsupported(kAdvice, false);
  body["top_logprobs"].Unsupported(kAdvice, 0);
  body["resume_tokens"].Unsupported(kAdvice, Json::array());
  body["prompt_logprobs"].Unsupported(kAdvice);
  body["return_routed_experts"].Unsupported(kAdvice, false);
  body["routed_experts_prompt_start"].Unsupported(kAdvice, 0);
  body["return_weight_versions"].Unsupported(kAdvice, false);
  body["return_sampling_mask"].Unsupported(kAdvice, false);
}

}  // namespace tandem
