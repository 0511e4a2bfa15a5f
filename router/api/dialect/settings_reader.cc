#include "router/api/dialect/settings_reader.h"

#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "absl/strings/numbers.h"
#include "router/api/dialect/constraint_reader.h"

namespace tandem {
namespace {

void ReadPenalties(const JsonField& body, v1::Sampling& sampling, FieldNames& names) {
  if (const auto value = body["repeat_penalty"].Float()) sampling.set_repeat_penalty(*value);
  if (const JsonField field = body["repetition_penalty"]; const auto value = field.Float()) {
    if (sampling.has_repeat_penalty()) field.Fail("cannot be combined with repeat_penalty");
    sampling.set_repeat_penalty(*value);
    sampling.set_penalize_prompt(true);
    names["repeat_penalty"] = field.path();
  }
  if (const auto value = body["penalize_prompt"].Bool()) sampling.set_penalize_prompt(*value);
  if (const auto value = body["repeat_last_n"].Integer(INT32_MIN, INT32_MAX)) {
    sampling.set_repeat_last_n(*value);
  }
  if (const auto value = body["frequency_penalty"].Float()) sampling.set_frequency_penalty(*value);
  if (const auto value = body["presence_penalty"].Float()) sampling.set_presence_penalty(*value);
  body["logit_bias"].ForEachMember([&](const std::string& key, const JsonField& bias) {
    uint32_t token = 0;
    if (!absl::SimpleAtoi(key, &token)) return bias.Fail("has a key that is not a token id");
    if (const auto value = bias.Float()) (*sampling.mutable_logit_bias())[token] = *value;
  });
}

void ReadSampling(const JsonField& body, v1::Sampling& sampling) {
  if (const auto value = body["temperature"].Float()) sampling.set_temperature(*value);
  if (const auto value = body["top_k"].Integer(-1, UINT32_MAX)) {
    sampling.set_top_k(*value < 0 ? 0 : *value);
  }
  if (const auto value = body["top_p"].Float()) sampling.set_top_p(*value);
  if (const auto value = body["min_p"].Float()) sampling.set_min_p(*value);
  // To llama.cpp and vLLM, -1 means no seed.
  if (const JsonField seed = body["seed"]; const auto value = seed.Bits64()) {
    if (*value != UINT64_MAX || seed.json().is_number_unsigned()) sampling.set_seed(*value);
  }
  if (const auto value = body["checkpoint_defaults"].Bool()) {
    sampling.set_checkpoint_defaults(*value);
  }
  const JsonField version = body["mirostat"];
  if (!version.present() || version.json() == 0) return;
  if (version.json() != 2) return version.Expected("0 (off) or 2 (Mirostat V2)");
  v1::Mirostat& mirostat = *sampling.mutable_mirostat();
  if (const auto value = body["mirostat_tau"].Float()) mirostat.set_tau(*value);
  if (const auto value = body["mirostat_eta"].Float()) mirostat.set_eta(*value);
}

void ReadTokenRules(const JsonField& body, v1::Sampling& sampling) {
  body["bad_words"].ForEachItem(
      [&](const JsonField& word) { sampling.add_bad_words(word.String().value_or("")); });
  const JsonField allowed = body["allowed_token_ids"];
  ReadTokenIds(allowed, *sampling.mutable_allowed_token_ids());
  if (sampling.allowed_token_ids().empty()) allowed.Expected("a list of at least one token id");
}

// A negative length, down to `lowest`, means until the context is full.
void ReadLength(const JsonField& field, int64_t lowest, v1::Stopping& stopping, FieldNames& names) {
  const std::optional<int64_t> length = field.Integer(lowest, UINT32_MAX);
  if (!length) return;
  if (*length < 0) {
    stopping.clear_max_tokens();
  } else {
    stopping.set_max_tokens(*length);
  }
  names["max_tokens"] = field.path();
}

void ReadStopping(const JsonField& body, v1::Stopping& stopping, FieldNames& names) {
  ReadMaxTokens(body["max_tokens"], stopping, names);
  ReadMaxTokens(body["max_completion_tokens"], stopping, names);
  // n_predict is llama.cpp's name for max_tokens, and wins over it as it does there.
  ReadLength(body["n_predict"], /*lowest=*/-2, stopping, names);
  stopping.set_min_tokens(body["min_tokens"].Uint32().value_or(0));
  ReadStopStrings(body["stop"], stopping);
  ReadTokenIds(body["stop_token_ids"], *stopping.mutable_stop_tokens());
  stopping.set_ignore_eos(body["ignore_eos"].Bool().value_or(false));
  for (const char* name : {"include_stop_str_in_output", "no_stop_trim"}) {
    if (body[name].Bool() == true) stopping.set_include_stop_string(true);
  }
}

void ReadTokenizing(const JsonField& body, v1::GenerateRequest& request) {
  if (const auto value = body["add_special_tokens"].Bool()) request.set_add_special_tokens(*value);
  if (const auto value = body["truncate_prompt_tokens"].Integer(-1, INT32_MAX)) {
    request.set_truncate_prompt_tokens(*value);
  }
  request.set_keep_special_tokens(body["skip_special_tokens"].Bool() == false);
}

}  // namespace

void ReadSettings(const JsonField& body, v1::GenerateRequest& request, FieldNames& names) {
  ReadModelAndSalt(body, request);
  ReadSampling(body, *request.mutable_sampling());
  ReadPenalties(body, *request.mutable_sampling(), names);
  ReadTokenRules(body, *request.mutable_sampling());
  ReadTokenizing(body, request);
  ReadStopping(body, *request.mutable_stopping(), names);
  ReadConstraint(body, request, names);
  ReadTokenIds(body["resume_tokens"], *request.mutable_resume_tokens());
  if (const auto value = body["speculate"].Bool()) request.set_speculate(*value);
  request.set_fingerprint(body["fingerprint"].String().value_or(""));
  request.set_allow_other_class(body["allow_other_class"].Bool().value_or(false));
}

void ReadModelAndSalt(const JsonField& body, v1::GenerateRequest& request) {
  if (const auto value = body["model"].String()) request.set_model(*value);
  if (const auto value = body["cache_salt"].String()) request.set_cache_salt(*value);
}

void ReadTokenIds(const JsonField& field, google::protobuf::RepeatedField<uint32_t>& ids) {
  field.ForEachItem([&](const JsonField& id) { ids.Add(id.Uint32().value_or(0)); });
}

void ReadMaxTokens(const JsonField& field, v1::Stopping& stopping, FieldNames& names) {
  ReadLength(field, /*lowest=*/-1, stopping, names);
}

void ReadStopStrings(const JsonField& field, v1::Stopping& stopping) {
  const auto add = [&](const JsonField& stop) {
    std::string text = stop.String().value_or("");
    if (!text.empty()) stopping.add_stop_strings(std::move(text));
  };
  if (field.is_array()) {
    field.ForEachItem(add);
  } else {
    add(field);
  }
}

}  // namespace tandem
