#include "router/api/http/reply_writer.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "router/api/http/json_field.h"
#include "router/text/tokenizer/unicode.h"

namespace tandem {
namespace {

// JSON has no infinity. This is OpenAI's stand-in.
constexpr double kImpossibleLogprob = -9999;

// As a double, the number reads back to the float's own bits.
double Logprob(float value) { return std::isfinite(value) ? value : kImpossibleLogprob; }

// A piece that is not whole characters is spelled as OpenAI spells it: "bytes:\xf0\x9f".
std::string TokenName(std::string_view piece) {
  if (!FindInvalidUtf8(piece)) return std::string(piece);
  std::string name = "bytes:";
  for (const unsigned char byte : piece) {
    absl::StrAppend(&name, "\\x", absl::Hex(byte, absl::kZeroPad2));
  }
  return name;
}

size_t CountCharacters(std::string_view text) {
  return text.size() - std::ranges::count_if(text, IsContinuationByte);
}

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

Json ChatLogprob(const std::string& piece, float logprob) {
  Json entry;
  entry["token"] = TokenName(piece);
  entry["logprob"] = Logprob(logprob);
  entry["bytes"] = std::vector<unsigned char>(piece.begin(), piece.end());
  return entry;
}

Json ChatLogprobs(const v1::GenerateResponse& piece) {
  Json content = Json::array();
  for (const v1::Token& token : piece.tokens()) {
    Json entry = ChatLogprob(token.piece(), token.logprob());
    Json& top = entry["top_logprobs"] = Json::array();
    for (const v1::Alternative& other : token.top()) {
      top.push_back(ChatLogprob(other.piece(), other.logprob()));
    }
    content.push_back(std::move(entry));
  }
  Json logprobs;
  logprobs["refusal"] = nullptr;
  logprobs["content"] = std::move(content);
  return logprobs;
}

// The four parallel arrays of /v1/completions.
class CompletionLogprobs {
 public:
  CompletionLogprobs() {
    for (const char* key : {"tokens", "token_logprobs", "top_logprobs", "text_offset"}) {
      json_[key] = Json::array();
    }
  }

  // Offsets count back from the end of the text, because a tokenizer may put a start token or a
  // space before it. The first token has no score.
  void AddPrompt(const Echo& echo, const v1::GenerateResponse& piece) {
    TextOffsets walk;
    std::vector<size_t> offsets;
    offsets.reserve(echo.pieces.size());
    for (const std::string_view bytes : echo.pieces) offsets.push_back(walk.Add(bytes));
    const size_t spelled = CountCharacters(JoinAsUtf8(echo.pieces));
    const size_t added = spelled - std::min(spelled, CountCharacters(echo.text));
    const int unscored = std::ssize(echo.pieces) - piece.prompt_logprobs_size();
    for (int i = 0; i < std::ssize(echo.pieces); ++i) {
      v1::Token bare;
      if (i < unscored) bare.set_piece(echo.pieces[i]);
      Add(i < unscored ? bare : piece.prompt_logprobs(i - unscored),
          offsets[i] - std::min(offsets[i], added));
    }
  }

  void Add(const v1::Token& token, size_t offset) {
    const std::string name = TokenName(token.piece());
    Json top;
    if (token.has_logprob()) {
      // Where two tokens have one spelling, the likelier comes first and stays.
      for (const v1::Alternative& other : token.top()) {
        top.emplace(TokenName(other.piece()), Logprob(other.logprob()));
      }
      top.emplace(name, Logprob(token.logprob()));
    }
    json_["tokens"].push_back(name);
    json_["token_logprobs"].push_back(token.has_logprob() ? Json(Logprob(token.logprob()))
                                                          : Json());
    json_["top_logprobs"].push_back(std::move(top));
    json_["text_offset"].push_back(offset);
  }

  Json Take() { return std::move(json_); }

 private:
  Json json_;
};

}  // namespace

std::string JoinAsUtf8(const std::vector<std::string_view>& pieces) {
  const std::string joined = absl::StrJoin(pieces, "");
  std::string_view bytes = joined;
  std::string text;
  while (!bytes.empty()) {
    const Utf8Char next = FirstChar(bytes);
    text += next.kind == Utf8Char::kValid ? bytes.substr(0, next.size) : "\uFFFD";
    bytes.remove_prefix(next.size);
  }
  return text;
}

size_t TextOffsets::Add(std::string_view piece) {
  uncounted_ += piece;
  std::string_view rest = uncounted_;
  while (rest.size() > piece.size()) {
    const Utf8Char next = FirstChar(rest);
    if (next.kind == Utf8Char::kTruncated || rest.size() - next.size < piece.size()) break;
    rest.remove_prefix(next.size);
    ++characters_;
  }
  uncounted_.erase(0, uncounted_.size() - rest.size());
  return characters_;
}

ReplyWriter::ReplyWriter(const ReplyOptions& options, int prompts, std::string id,
                         std::string model)
    : options_(options),
      id_(std::move(id)),
      model_(std::move(model)),
      echoes_(prompts),
      progress_(prompts * options.choices_per_prompt) {}

void ReplyWriter::SetEcho(int prompt, Echo echo) { echoes_[prompt] = std::move(echo); }

std::optional<std::string> ReplyWriter::Chunk(int choice, const v1::GenerateResponse& piece) {
  Record(choice, piece);
  const bool shows_tokens = (options_.logprobs || options_.token_ids) && !piece.tokens().empty();
  if (progress_[choice].begun && !shows_tokens && piece.text().empty() &&
      piece.reasoning().empty() && piece.tool_calls().empty() &&
      piece.finish_reason() == v1::FINISH_REASON_UNSPECIFIED) {
    return std::nullopt;
  }
  Json choices;
  choices.push_back(Choice(choice, piece));
  Json chunk = Envelope(std::move(choices));
  if (options_.stream_usage) chunk["usage"] = nullptr;
  return ToText(chunk);
}

std::string ReplyWriter::UsageChunk() const {
  Json chunk = Envelope(Json::array());
  chunk["usage"] = Usage();
  return ToText(chunk);
}

std::string ReplyWriter::Whole(const std::vector<v1::GenerateResponse>& choices) {
  Json list;
  for (int i = 0; i < std::ssize(choices); ++i) {
    Record(i, choices[i]);
    list.push_back(Choice(i, choices[i]));
  }
  Json reply = Envelope(std::move(list));
  reply["usage"] = Usage();
  return ToText(reply);
}

void ReplyWriter::Record(int choice, const v1::GenerateResponse& piece) {
  if (!piece.fingerprint().empty()) fingerprint_ = piece.fingerprint();
  completion_tokens_ += piece.usage().completion_tokens();
  drafted_tokens_ += piece.usage().drafted_tokens();
  accepted_tokens_ += piece.usage().accepted_tokens();
  if (choice % options_.choices_per_prompt == 0) {
    prompt_tokens_ += piece.usage().prompt_tokens();
    cached_tokens_ += piece.usage().cached_tokens();
  }
}

Json ReplyWriter::Envelope(Json choices) const {
  Json reply;
  reply["id"] = id_;
  reply["object"] = options_.endpoint == Endpoint::kCompletions ? "text_completion"
                    : options_.stream                           ? "chat.completion.chunk"
                                                                : "chat.completion";
  reply["created"] = options_.created;
  reply["model"] = model_;
  reply["system_fingerprint"] = fingerprint_;
  reply["seed"] = options_.seed;
  reply["choices"] = std::move(choices);
  return reply;
}

Json ReplyWriter::Choice(int choice, const v1::GenerateResponse& piece) {
  Progress& progress = progress_[choice];
  Json json;
  Json logprobs;
  json["index"] = choice;
  if (options_.endpoint == Endpoint::kChat) {
    json[options_.stream ? "delta" : "message"] = Message(piece, progress);
    if (options_.logprobs) logprobs = ChatLogprobs(piece);
  } else {
    const Echo& echo = echoes_[choice / options_.choices_per_prompt];
    json["text"] = progress.begun ? piece.text() : echo.text + piece.text();
    if (options_.logprobs) {
      CompletionLogprobs arrays;
      if (!progress.begun) {
        arrays.AddPrompt(echo, piece);
        progress.offsets = TextOffsets(CountCharacters(echo.text));
      }
      for (const v1::Token& token : piece.tokens()) {
        arrays.Add(token, progress.offsets.Add(token.piece()));
      }
      logprobs = arrays.Take();
    }
  }
  json["finish_reason"] = FinishReason(piece.finish_reason());
  if (options_.token_ids) {
    Json& ids = json["token_ids"] = Json::array();
    for (const v1::Token& token : piece.tokens()) ids.push_back(token.id());
  }
  json["logprobs"] = std::move(logprobs);
  progress.begun = true;
  return json;
}

Json ReplyWriter::Message(const v1::GenerateResponse& piece, Progress& progress) const {
  Json message = Json::object();
  if (!progress.begun) {
    message["role"] = "assistant";
    message["content"] = piece.tool_calls().empty() ? Json("") : Json();
  }
  if (!piece.text().empty()) message["content"] = piece.text();
  if (!piece.reasoning().empty()) message["reasoning_content"] = piece.reasoning();
  for (const v1::ToolCall& call : piece.tool_calls()) {
    Json entry;
    if (options_.stream) entry["index"] = call.index();
    if (call.index() >= progress.tool_calls) {
      ++progress.tool_calls;
      entry["id"] = call.id();
      entry["type"] = "function";
      entry["function"]["name"] = call.name();
    }
    entry["function"]["arguments"] = call.arguments_json();
    message["tool_calls"].push_back(std::move(entry));
  }
  return message;
}

Json ReplyWriter::Usage() const {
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
  return usage;
}

}  // namespace tandem
