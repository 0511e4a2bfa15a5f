#include "router/api/openai/reply_writer.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/str_cat.h"
#include "router/api/openai/json_field.h"
#include "router/request/inference.h"

namespace tandem {
namespace {

Json FinishReason(v1::FinishReason reason) {
  switch (reason) {
    case v1::FINISH_REASON_STOP:
      return "stop";
    case v1::FINISH_REASON_LENGTH:
      return "length";
    case v1::FINISH_REASON_TOOL_CALLS:
      return "tool_calls";
    default:
      return nullptr;
  }
}

// The text of an object that has members, without its closing brace.
absl::Cord Unclosed(const Json& object) {
  std::string text = ToText(object);
  text.pop_back();
  return absl::Cord(std::move(text));
}

}  // namespace

ReplyWriter::ReplyWriter(const ReplyOptions& options, size_t prompts, std::string id,
                         std::string model)
    : options_(options),
      id_(std::move(id)),
      model_(std::move(model)),
      choices_(prompts * options.choices_per_prompt, {LogprobsWriter(options.kind)}) {}

void ReplyWriter::AddEcho(int choice, Echo echo) {
  if (options_.logprobs) choices_[choice].logprobs.AddEcho(echo);
  choices_[choice].unwritten.set_text(std::move(echo.text));
}

void ReplyWriter::Add(int choice, v1::GenerateResponse piece) {
  Record(choice, piece);
  Choice& state = choices_[choice];
  if (options_.logprobs) state.logprobs.Add(piece);
  if (options_.token_ids) {
    for (const v1::Token& token : piece.tokens()) state.token_ids.Add(absl::StrCat(token.id()));
  }
  piece.clear_tokens();
  piece.clear_prompt_logprobs();
  AppendResponse(std::move(piece), state.unwritten);
  if (!options_.stream && state.unwritten.finish_reason() != v1::FINISH_REASON_UNSPECIFIED) {
    state.finished = TakeChoice(choice);
  }
  Recount(state);
}

std::optional<absl::Cord> ReplyWriter::TakeChunk(int choice) {
  Choice& state = choices_[choice];
  if (state.begun && state.bytes == 0 &&
      state.unwritten.finish_reason() == v1::FINISH_REASON_UNSPECIFIED) {
    return std::nullopt;
  }
  absl::Cord json = TakeChoice(choice);
  Recount(state);
  return Envelope(state.fingerprint, std::move(json), options_.stream_usage ? "null" : "");
}

absl::Cord ReplyWriter::UsageChunk() const {
  return Envelope(fingerprints_.empty() ? "" : fingerprints_.back(), {}, Usage());
}

absl::Cord ReplyWriter::TakeWhole() {
  absl::Cord list;
  for (Choice& choice : choices_) {
    if (!list.empty()) list.Append(",");
    list.Append(std::exchange(choice.finished, {}));
  }
  bytes_ = 0;
  return Envelope(fingerprints_.empty() ? "" : fingerprints_.back(), std::move(list), Usage());
}

void ReplyWriter::Record(int choice, const v1::GenerateResponse& piece) {
  const auto note_fingerprint = [&](const std::string& fingerprint) {
    std::erase(fingerprints_, fingerprint);
    fingerprints_.push_back(fingerprint);
  };
  for (const std::string& earlier : piece.earlier_fingerprints()) note_fingerprint(earlier);
  if (!piece.fingerprint().empty()) {
    note_fingerprint(piece.fingerprint());
    choices_[choice].fingerprint = piece.fingerprint();
  }
  if (piece.has_seed()) options_.seed = piece.seed();
  completion_tokens_ += piece.usage().completion_tokens();
  drafted_tokens_ += piece.usage().drafted_tokens();
  accepted_tokens_ += piece.usage().accepted_tokens();
  if (choice % options_.choices_per_prompt == 0) {
    prompt_tokens_ += piece.usage().prompt_tokens();
    cached_tokens_ += piece.usage().cached_tokens();
  }
}

void ReplyWriter::Recount(Choice& choice) {
  constexpr size_t kStringGrowth = 2;
  const v1::GenerateResponse& unwritten = choice.unwritten;
  size_t text = unwritten.text().size() + unwritten.reasoning().size();
  for (const v1::ToolCall& call : unwritten.tool_calls()) {
    text += sizeof(call) + call.arguments_json().size();
  }
  bytes_ -= choice.bytes;
  choice.bytes = kStringGrowth * text + choice.logprobs.bytes() + choice.token_ids.bytes() +
                 choice.finished.size();
  bytes_ += choice.bytes;
}

absl::Cord ReplyWriter::Envelope(const std::string& fingerprint, absl::Cord choices,
                                 std::string_view usage) const {
  Json reply;
  reply["id"] = id_;
  reply["object"] = options_.kind == CompletionKind::kText ? "text_completion"
                    : options_.stream                      ? "chat.completion.chunk"
                                                           : "chat.completion";
  reply["created"] = options_.created;
  reply["model"] = model_;
  reply["system_fingerprint"] = fingerprint;
  for (const std::string& other : fingerprints_) {
    if (other != fingerprint) reply["earlier_fingerprints"].push_back(other);
  }
  reply["seed"] = options_.seed;
  absl::Cord json = Unclosed(reply);
  json.Append(R"(,"choices":[)");
  json.Append(std::move(choices));
  json.Append(usage.empty() ? "]}" : absl::StrCat(R"(],"usage":)", usage, "}"));
  return json;
}

absl::Cord ReplyWriter::TakeChoice(int index) {
  Choice& choice = choices_[index];
  Json head;
  head["index"] = index;
  if (options_.kind == CompletionKind::kChat) {
    head[options_.stream ? "delta" : "message"] = Message(choice);
  } else {
    head["text"] = choice.unwritten.text();
  }
  head["finish_reason"] = FinishReason(choice.unwritten.finish_reason());
  absl::Cord json = Unclosed(head);
  if (options_.token_ids) {
    json.Append(R"(,"token_ids":)");
    choice.token_ids.MoveTo(json);
  }
  json.Append(R"(,"logprobs":)");
  if (options_.logprobs) {
    choice.logprobs.MoveTo(json);
  } else {
    json.Append("null");
  }
  json.Append("}");
  v1::GenerateResponse().Swap(&choice.unwritten);  // Clearing it would keep its memory.
  choice.begun = true;
  return json;
}

Json ReplyWriter::Message(Choice& choice) const {
  const v1::GenerateResponse& piece = choice.unwritten;
  Json message = Json::object();
  if (!choice.begun) {
    message["role"] = "assistant";
    message["content"] = piece.tool_calls().empty() ? Json("") : Json();
  }
  if (!piece.text().empty()) message["content"] = piece.text();
  if (!piece.reasoning().empty()) message["reasoning_content"] = piece.reasoning();
  for (const v1::ToolCall& call : piece.tool_calls()) {
    Json entry;
    if (options_.stream) entry["index"] = call.index();
    if (call.index() >= choice.tool_calls) {
      ++choice.tool_calls;
      entry["id"] = call.id();
      entry["type"] = "function";
      entry["function"]["name"] = call.name();
    }
    entry["function"]["arguments"] = call.arguments_json();
    message["tool_calls"].push_back(std::move(entry));
  }
  return message;
}

std::string ReplyWriter::Usage() const {
  Json usage;
  usage["prompt_tokens"] = prompt_tokens_;
  usage["completion_tokens"] = completion_tokens_;
  usage["total_tokens"] = prompt_tokens_ + completion_tokens_;
  usage["prompt_tokens_details"]["cached_tokens"] = cached_tokens_;
  if (drafted_tokens_ > 0) {
    Json& details = usage["completion_tokens_details"];
    details["accepted_prediction_tokens"] = accepted_tokens_;
    details["rejected_prediction_tokens"] = drafted_tokens_ - accepted_tokens_;
  }
  return ToText(usage);
}

}  // namespace tandem
