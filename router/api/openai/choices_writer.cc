#include "router/api/openai/choices_writer.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "router/api/dialect/json_field.h"
#include "router/api/http/status_code.h"
#include "router/api/openai/errors.h"
#include "router/api/openai/logprobs_writer.h"
#include "router/api/openai/readouts_writer.h"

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

// Each piece is written as it comes, so no step takes long.
class ChoicesWriter final : public ReplyWriter {
 public:
  ChoicesWriter(CompletionKind kind, ReplyContext context);

  void Begin(int choice, std::span<const TokenId> prompt) override;
  void Add(int choice, v1::GenerateResponse piece) override;
  absl::Cord TakeWhole() override;
  ServerEvents TakeEvents(int choice) override;
  ServerEvents KeepAlive() override { return {}; }
  ServerEvents EndEvents() override;
  ServerEvents FailureEvents(const absl::Status& error) override;
  size_t bytes() const override { return bytes_ + chat_prompt_ids_.size(); }

 private:
  struct Choice {
    LogprobsWriter logprobs;
    ReadoutsWriter readouts;
    JsonArrayText token_ids;
    std::string prompt_ids;  // For a text, the JSON array of its tokens, until it is written.
    // The responses since the last chunk, merged, without their tokens.
    v1::GenerateResponse unwritten;
    absl::Cord finished;  // Its JSON, for a whole reply.
    size_t bytes = 0;     // The memory of the six members above.
    std::string fingerprint;
    bool begun = false;  // It has had a chunk.
    int tool_calls = 0;  // How many tool calls its chunks have begun.
  };

  Echo EchoOf(const v1::GenerateRequest& request, std::span<const TokenId> prompt) const;
  void Record(int choice, const v1::GenerateResponse& piece);
  void Recount(Choice& choice);
  ServerEvent TakeChunk(int index);
  absl::Cord TakeChoice(int index);
  // `usage` is JSON, or empty for no such member.
  absl::Cord Envelope(const std::string& fingerprint, absl::Cord choices, std::string_view usage);
  Json Message(Choice& choice) const;
  std::string Usage() const;

  const CompletionKind kind_;
  const ReplyContext context_;
  const ReplyOptions& options_ = context_.request.reply;
  uint64_t seed_ = options_.seed;
  std::string chat_prompt_ids_;  // The JSON array of a chat's tokens, until it is written.
  std::vector<std::string> fingerprints_;  // Each that a choice has run under, the latest last.
  std::string weight_version_;             // All choices have the same.
  std::vector<Choice> choices_;
  int chunked_choices_ = 0;  // In a chat, all choices before this one have had a chunk.
  size_t bytes_ = 0;
  size_t prompt_tokens_ = 0;
  size_t cached_tokens_ = 0;
  size_t drafted_tokens_ = 0;
  size_t accepted_tokens_ = 0;
  size_t completion_tokens_ = 0;
};

ChoicesWriter::ChoicesWriter(CompletionKind kind, ReplyContext context)
    : kind_(kind),
      context_(std::move(context)),
      choices_(context_.request.prompts.size() * options_.choices_per_prompt,
               {LogprobsWriter(kind, options_), ReadoutsWriter(options_)}) {}

void ChoicesWriter::Begin(int choice, std::span<const TokenId> prompt) {
  Choice& state = choices_[choice];
  if (options_.token_ids) {
    // As in vLLM, a chat has its prompt's tokens once, and a text has them in each choice.
    const auto ids = [&] { return absl::StrCat("[", absl::StrJoin(prompt, ","), "]"); };
    if (kind_ == CompletionKind::kText) {
      state.prompt_ids = ids();
    } else if (kind_ == CompletionKind::kChat && chunked_choices_ == 0 &&
               chat_prompt_ids_.empty()) {
      chat_prompt_ids_ = ids();
    }
  }
  // Likewise for its log probabilities.
  if (options_.prompt_logprobs && (kind_ == CompletionKind::kText || choice == 0)) {
    state.readouts.BeginPromptLogprobs();
  }
  if (!options_.echo) return;
  Echo echo = EchoOf(context_.request.prompts[choice / options_.choices_per_prompt], prompt);
  if (options_.logprobs) state.logprobs.AddEcho(echo);
  state.unwritten.set_text(std::move(echo.text));
}

Echo ChoicesWriter::EchoOf(const v1::GenerateRequest& request,
                           std::span<const TokenId> prompt) const {
  Echo echo = {.first_token = static_cast<uint32_t>(prompt.front())};
  if (request.has_tokens() || options_.logprobs) {
    for (const TokenId token : prompt) echo.pieces.push_back(context_.inference.Piece(token));
  }
  echo.text = request.has_tokens() ? JoinAsUtf8(echo.pieces) : request.text();
  return echo;
}

void ChoicesWriter::Add(int choice, v1::GenerateResponse piece) {
  Record(choice, piece);
  Choice& state = choices_[choice];
  if (options_.logprobs) state.logprobs.Add(piece);
  state.readouts.Add(piece);
  if (options_.token_ids) {
    for (const v1::Token& token : piece.tokens()) state.token_ids.Add(absl::StrCat(token.id()));
  }
  piece.clear_tokens();
  piece.clear_prompt_logprobs();
  piece.clear_routed_experts();
  AppendResponse(std::move(piece), state.unwritten);
  if (!options_.stream && state.unwritten.finish_reason() != v1::FINISH_REASON_UNSPECIFIED) {
    state.finished = TakeChoice(choice);
  }
  Recount(state);
}

ServerEvents ChoicesWriter::TakeEvents(int choice) {
  const Choice& state = choices_[choice];
  if (state.begun && state.bytes == 0 &&
      state.unwritten.finish_reason() == v1::FINISH_REASON_UNSPECIFIED) {
    return {};
  }
  ServerEvents events;
  if (kind_ == CompletionKind::kChat) {
    // Clients expect the choices to begin in order, so one that is late begins with an empty chunk.
    for (; chunked_choices_ < choice; ++chunked_choices_) {
      Choice& late = choices_[chunked_choices_];
      if (late.fingerprint.empty()) late.fingerprint = state.fingerprint;
      events.push_back(TakeChunk(chunked_choices_));
    }
    chunked_choices_ = std::max(chunked_choices_, choice + 1);
  }
  events.push_back(TakeChunk(choice));
  return events;
}

ServerEvent ChoicesWriter::TakeChunk(int index) {
  Choice& choice = choices_[index];
  absl::Cord json = TakeChoice(index);
  Recount(choice);
  return {.data =
              Envelope(choice.fingerprint, std::move(json), options_.stream_usage ? "null" : "")};
}

ServerEvents ChoicesWriter::EndEvents() {
  ServerEvents events;
  if (options_.stream_usage) {
    events.push_back(
        {.data = Envelope(fingerprints_.empty() ? "" : fingerprints_.back(), {}, Usage())});
  }
  events.push_back({.data = absl::Cord("[DONE]")});
  return events;
}

ServerEvents ChoicesWriter::FailureEvents(const absl::Status& error) {
  return {{.data = absl::Cord(OpenAiError(HttpStatusOf(error), error).body)}};
}

absl::Cord ChoicesWriter::TakeWhole() {
  absl::Cord list;
  for (Choice& choice : choices_) {
    if (!list.empty()) list.Append(",");
    list.Append(std::exchange(choice.finished, {}));
  }
  bytes_ = 0;
  return Envelope(fingerprints_.empty() ? "" : fingerprints_.back(), std::move(list), Usage());
}

void ChoicesWriter::Record(int choice, const v1::GenerateResponse& piece) {
  const auto note_fingerprint = [&](const std::string& fingerprint) {
    std::erase(fingerprints_, fingerprint);
    fingerprints_.push_back(fingerprint);
  };
  for (const std::string& earlier : piece.earlier_fingerprints()) note_fingerprint(earlier);
  if (!piece.weight_version().empty()) weight_version_ = piece.weight_version();
  if (!piece.fingerprint().empty()) {
    note_fingerprint(piece.fingerprint());
    choices_[choice].fingerprint = piece.fingerprint();
  }
  if (piece.has_seed()) seed_ = piece.seed();
  completion_tokens_ += piece.usage().completion_tokens();
  drafted_tokens_ += piece.usage().drafted_tokens();
  accepted_tokens_ += piece.usage().accepted_tokens();
  if (choice % options_.choices_per_prompt == 0) {
    prompt_tokens_ += piece.usage().prompt_tokens();
    cached_tokens_ += piece.usage().cached_tokens();
  }
}

void ChoicesWriter::Recount(Choice& choice) {
  constexpr size_t kStringGrowth = 2;
  const v1::GenerateResponse& unwritten = choice.unwritten;
  size_t text = unwritten.text().size() + unwritten.reasoning().size();
  for (const v1::ToolCall& call : unwritten.tool_calls()) {
    text += sizeof(call) + call.arguments_json().size();
  }
  bytes_ -= choice.bytes;
  choice.bytes = kStringGrowth * text + choice.logprobs.bytes() + choice.token_ids.bytes() +
                 choice.readouts.bytes() + choice.prompt_ids.size() + choice.finished.size();
  bytes_ += choice.bytes;
}

absl::Cord ChoicesWriter::Envelope(const std::string& fingerprint, absl::Cord choices,
                                   std::string_view usage) {
  Json reply;
  if (kind_ == CompletionKind::kChat) {
    reply["id"] = absl::StrCat("chatcmpl-", context_.id);
    reply["object"] = options_.stream ? "chat.completion.chunk" : "chat.completion";
  } else if (kind_ == CompletionKind::kText) {
    reply["id"] = absl::StrCat("cmpl-", context_.id);
    reply["object"] = "text_completion";
  } else {
    reply["request_id"] = options_.request_id.empty() ? context_.id : options_.request_id;
  }
  reply["created"] = options_.created;
  reply["model"] = context_.model;
  reply["system_fingerprint"] = fingerprint;
  if (!weight_version_.empty()) reply["weight_version"] = weight_version_;
  for (const std::string& other : fingerprints_) {
    if (other != fingerprint) reply["earlier_fingerprints"].push_back(other);
  }
  reply["seed"] = seed_;
  absl::Cord json = Unclosed(reply);
  if (!chat_prompt_ids_.empty()) {
    json.Append(R"(,"prompt_token_ids":)");
    json.Append(std::exchange(chat_prompt_ids_, {}));
  }
  choices_.front().readouts.MovePromptLogprobsTo(json);
  json.Append(R"(,"choices":[)");
  json.Append(std::move(choices));
  json.Append(usage.empty() ? "]}" : absl::StrCat(R"(],"usage":)", usage, "}"));
  return json;
}

absl::Cord ChoicesWriter::TakeChoice(int index) {
  Choice& choice = choices_[index];
  Json head;
  head["index"] = index;
  if (kind_ == CompletionKind::kChat) {
    head[options_.stream ? "delta" : "message"] = Message(choice);
  } else if (kind_ == CompletionKind::kText) {
    head["text"] = choice.unwritten.text();
  }
  head["finish_reason"] = FinishReason(choice.unwritten.finish_reason());
  absl::Cord json = Unclosed(head);
  if (!choice.prompt_ids.empty()) {
    json.Append(R"(,"prompt_token_ids":)");
    json.Append(std::exchange(choice.prompt_ids, {}));
  }
  if (options_.token_ids) {
    json.Append(R"(,"token_ids":)");
    choice.token_ids.MoveTo(json);
  }
  if (kind_ == CompletionKind::kText) choice.readouts.MovePromptLogprobsTo(json);
  choice.readouts.MoveOutputTo(json);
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

Json ChoicesWriter::Message(Choice& choice) const {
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

std::string ChoicesWriter::Usage() const {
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

}  // namespace

std::unique_ptr<ReplyWriter> NewChatWriter(ReplyContext context) {
  return std::make_unique<ChoicesWriter>(CompletionKind::kChat, std::move(context));
}

std::unique_ptr<ReplyWriter> NewTextWriter(ReplyContext context) {
  return std::make_unique<ChoicesWriter>(CompletionKind::kText, std::move(context));
}

std::unique_ptr<ReplyWriter> NewTokensWriter(ReplyContext context) {
  return std::make_unique<ChoicesWriter>(CompletionKind::kTokens, std::move(context));
}

}  // namespace tandem
