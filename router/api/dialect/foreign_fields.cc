#include "router/api/dialect/foreign_fields.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/log/check.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "proto/runtime/edit_distance.h"

namespace tandem {
namespace {

// The fields that chats, text completions or both support. The other dialects obey them too, or
// refuse them by name.
constexpr std::string_view kObeyedFields =
    "add_generation_prompt add_special_tokens allow_other_class allowed_token_ids bad_words "
    "best_of cache_salt chat_template_kwargs checkpoint_defaults continue_final_message ebnf echo "
    "enable_thinking fingerprint frequency_penalty grammar guided_choice guided_grammar "
    "guided_json guided_json_object guided_regex ignore_eos include_stop_str_in_output "
    "json_schema logit_bias logprobs logprobs_mode max_completion_tokens max_tokens messages "
    "min_p min_tokens mirostat mirostat_eta mirostat_tau model n n_predict no_stop_trim "
    "parallel_tool_calls penalize_prompt predicted_token_ids presence_penalty prompt "
    "prompt_logprobs regex repeat_last_n repeat_penalty repetition_penalty response_format "
    "resume_tokens return_routed_experts return_sampling_mask return_token_ids "
    "return_tokens_as_token_ids "
    "return_weight_versions routed_experts_prompt_start seed skip_special_tokens speculate "
    "stop stop_token_ids stream stream_options structured_outputs temperature tool_choice tools "
    "top_k top_logprobs top_p truncate_prompt_tokens unix_time";

// Fields of other servers that pass, although their names look like misspellings of ours.
constexpr std::string_view kHarmlessFields = "mode models speculative";

struct UnsupportedFields {
  std::string_view names;
  std::string_view advice;
  // A JSON array of the values that change nothing, beside null and what is empty.
  std::string_view neutral = "[]";
};

constexpr std::string_view kLeaveOut = "leave it out";
constexpr std::string_view kUseFilters = "use top_k, top_p, min_p or mirostat";
constexpr std::string_view kUsePenalties = "use repeat_penalty or frequency_penalty";
constexpr std::string_view kUseTemplate = "set the template's own variable in chat_template_kwargs";
constexpr std::string_view kSeparated = "reasoning comes as reasoning_content";
constexpr std::string_view kUseLogprobs = "use logprobs";

// A setting that acts only with another, such as dry_base or xtc_threshold, needs no entry.
constexpr UnsupportedFields kUnsupportedFields[] = {
    // OpenAI
    {"suffix", "write the model's fill-in tokens into the prompt"},
    {"functions", "use tools"},
    {"function_call", "use tool_choice", R"(["none"])"},
    {"audio", "the output is text"},
    {"modalities", "the output is text", R"([["text"]])"},
    {"web_search_options", "offer a search function in tools"},
    {"moderation", kLeaveOut},
    {"verbosity", kLeaveOut, R"(["medium"])"},
    {"reasoning_effort", "it is for chats"},
    {"reasoning thinking", "use reasoning_effort, enable_thinking or chat_template_kwargs"},
    // vLLM
    {"use_beam_search", "ask for n choices with logprobs and rank them", "[false]"},
    {"length_penalty", "it belongs to beam search", "[1]"},
    {"logprob_token_ids", kUseLogprobs},
    {"return_tokens", "use return_token_ids", "[false]"},
    {"truncation_side", "the prompt's last tokens are kept", R"(["left"])"},
    {"documents", "put them in chat_template_kwargs"},
    {"chat_template", "start the server with --chat-template"},
    {"prompt_embeds", "send text or token ids"},
    {"structural_tag", "use tools or grammar"},
    {"guided_whitespace_pattern", "use grammar"},
    {"include_reasoning", kSeparated, "[true]"},
    {"thinking_token_budget thinking_budget_tokens thinking_budget reasoning_budget",
     "use max_tokens", "[-1]"},
    {"logits_processors vllm_xargs", "use logit_bias, bad_words or a constraint"},
    {"repetition_detection", kUsePenalties},
    {"watermarking watermark", kLeaveOut, R"([false, {"enabled": false}])"},
    // SGLang
    {"stop_regex", "use stop"},
    {"input_ids", "send them as the prompt of /v1/completions"},
    {"lora lora_path", "give a loaded adapter's name as model"},
    {"custom_logit_processor custom_params", "use logit_bias, bad_words or a constraint"},
    {"session_params", "send the whole conversation"},
    {"sampling_params", "give its members in the body itself"},
    {"task", kUseTemplate},
    {"separate_reasoning", kSeparated, "[true]"},
    {"return_hidden_states", kLeaveOut, "[false]"},
    // llama.cpp
    {"typical_p typ_p tfs_z", kUseFilters, "[1]"},
    {"top_n_sigma", kUseFilters, "[-1, 0]"},
    {"adaptive_target", kUseFilters, "[-1]"},
    {"xtc_probability dynatemp_range top_a", kUseFilters, "[0]"},
    {"min_keep", "the filters always keep one token", "[0, 1]"},
    {"samplers", "their order is fixed"},
    {"dry_multiplier", kUsePenalties, "[0]"},
    {"n_probs", kUseLogprobs, "[0]"},
    {"post_sampling_probs", "set logprobs_mode to processed_logprobs", "[false]"},
    {"n_cmpl", "use n", "[1]"},
    {"n_indent", "use stop", "[0]"},
    {"t_max_predict_ms", "use max_tokens", "[-1, 0]"},
    {"grammar_lazy", "a grammar holds for the whole answer", "[false]"},
    {"grammar_triggers", "a grammar holds for the whole answer"},
    {"preserved_tokens", "set skip_special_tokens to false"},
    {"reasoning_format", kSeparated, R"(["auto", "deepseek"])"},
    {"thinking_forced_open", kUseTemplate, "[false]"},
    {"parse_tool_calls", "calls come as tool_calls", "[true]"},
    {"response_fields", kLeaveOut},
    // The names of transformers and of other APIs, which are often sent by habit.
    {"max_new_tokens max_output_tokens max_length num_predict", "use max_tokens"},
    {"min_new_tokens", "use min_tokens", "[0]"},
    {"stop_sequences stop_strings", "use stop"},
    {"do_sample", "set temperature to 0", "[true]"},
    {"num_beams num_return_sequences", "use n", "[1]"},
    {"no_repeat_ngram_size", kUsePenalties, "[0]"},
    {"system", "send it as the first of the messages"},
    {"extra_body", "give its members in the body itself"},
};

// In lower case and without separators, so that maxTokens and max-tokens equal max_tokens.
std::string Letters(std::string_view name) {
  std::string letters;
  for (const char c : name) {
    if (absl::ascii_isalnum(c) || !absl::ascii_isascii(c)) letters += absl::ascii_tolower(c);
  }
  return letters;
}

// The longer two names are, the more they may differ and still be meant as one.
size_t AllowedEdits(size_t letters) { return letters >= 10 ? 2 : letters >= 5 ? 1 : 0; }

class FieldTable {
 public:
  FieldTable() {
    for (const std::string_view name : absl::StrSplit(kObeyedFields, ' ')) Add(name, nullptr);
    for (const UnsupportedFields& fields : kUnsupportedFields) {
      for (const std::string_view name : absl::StrSplit(fields.names, ' ')) Add(name, &fields);
    }
    for (const std::string_view name : absl::StrSplit(kHarmlessFields, ' ')) by_name_[name] = {};
  }

  void Check(const std::string& name, const JsonField& value,
             std::span<const std::string_view> own_fields) const {
    if (!value.present() || std::ranges::count(own_fields, name) > 0) return;
    if (const auto known = by_name_.find(name); known != by_name_.end()) {
      const UnsupportedFields* unsupported = known->second;
      if (unsupported == nullptr || IsNeutral(name, value.json(), *unsupported)) return;
      return value.Unsupported(unsupported->advice);
    }
    if (const std::string_view meant = NearestName(name, own_fields); !meant.empty()) {
      value.Fail(absl::StrCat("is not a field; did you mean ", meant, "?"));
    }
  }

 private:
  struct Spelling {
    std::string_view name;
    std::string letters;
  };

  void Add(std::string_view name, const UnsupportedFields* unsupported) {
    CHECK(by_name_.emplace(name, unsupported).second) << name;
    spellings_.push_back({name, Letters(name)});
  }

  static bool IsNeutral(std::string_view name, const Json& value, const UnsupportedFields& fields) {
    const bool is_empty =
        value.is_string() ? value.get_ref<const std::string&>().empty() : value.empty();
    // An empty object turns OpenAI's search on.
    if (is_empty) return name != "web_search_options";
    const Json neutral = Json::parse(fields.neutral);
    return std::ranges::find(neutral, value) != neutral.end();
  }

  // Empty if none is near.
  std::string_view NearestName(std::string_view name,
                               std::span<const std::string_view> own_fields) const {
    const std::string letters = Letters(name);
    for (size_t edits = 0; edits <= AllowedEdits(letters.size() + 1); ++edits) {
      const auto is_near = [&](std::string_view known) {
        const size_t allowed = AllowedEdits(std::max(letters.size(), known.size()));
        return edits <= allowed && IsWithinEdits(letters, known, edits);
      };
      for (const std::string_view own : own_fields) {
        if (is_near(Letters(own))) return own;
      }
      for (const Spelling& known : spellings_) {
        if (is_near(known.letters)) return known.name;
      }
    }
    return {};
  }

  // Every known name. The value is null for a field that is not refused.
  absl::flat_hash_map<std::string_view, const UnsupportedFields*> by_name_;
  std::vector<Spelling> spellings_;
};

}  // namespace

void RefuseForeignFields(const JsonField& body, std::span<const std::string_view> own_fields) {
  constexpr size_t kMaxFields = 1024;  // Each unknown one is compared with every known name.
  static const FieldTable& table = *new FieldTable;
  const bool is_greedy = body["temperature"].Float() == 0.0F;
  size_t count = 0;
  body.ForEachMember([&](const std::string& name, const JsonField& value) {
    if (++count > kMaxFields) {
      return value.Fail(absl::StrCat("is one field too many; a body may have ", kMaxFields));
    }
    if (name == "do_sample" && is_greedy) return;
    table.Check(name, value, own_fields);
  });
}

void RefuseSettingsOutside(std::string_view member, const JsonField& body,
                           std::span<const std::string_view> own_fields) {
  for (const std::string_view name : absl::StrSplit(kObeyedFields, ' ')) {
    const JsonField setting = body[name];
    if (setting.present() && std::ranges::count(own_fields, name) == 0) {
      setting.Fail(absl::StrCat("belongs in ", member));
    }
  }
  RefuseForeignFields(body, own_fields);
}

}  // namespace tandem
