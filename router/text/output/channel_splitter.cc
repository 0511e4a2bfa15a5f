#include "router/text/output/channel_splitter.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace tandem {
namespace {

constexpr size_t kMaxHeaderBytes = 512;
constexpr std::string_view kHarmonyBody = "<|message|>";
constexpr std::string_view kHarmonyRecipient = " to=";

// The word that follows `label` in `header`. Empty if there is no such label.
std::string_view WordAfter(std::string_view label, std::string_view header) {
  const size_t at = header.find(label);
  if (at == header.npos) return {};
  header.remove_prefix(at + label.size());
  return header.substr(0, header.find_first_of(" \n<"));
}

}  // namespace

void ChannelSplitter::Add(char c, std::string& reasoning, std::string& answer) {
  if (state_ == State::kHeader) {
    header_ += c;
    if (!MayBeHeader()) {
      // The model has left its format, so all that it says is the answer.
      answer += std::exchange(header_, {});
      state_ = State::kFinal;
    } else if (header_.ends_with(kHarmonyBody)) {
      BeginBody(reasoning, answer);
    }
    return;
  }
  const bool is_quoted = state_ == State::kCall && nesting_.in_string;
  std::string text;
  bool has_ended = false;
  if (is_quoted || (state_ == State::kFinal && constrained_)) {
    text = c;
  } else {
    has_ended = body_end_.Add(c, text);
  }
  for (const char byte : text) nesting_.Add(byte);
  (state_ == State::kAnalysis ? reasoning : answer) += text;
  if (has_ended) {
    state_ = State::kHeader;
    is_first_ = false;
  }
}

void ChannelSplitter::Finish(std::string& reasoning, std::string& answer) {
  (state_ == State::kAnalysis ? reasoning : answer) += body_end_.Finish();
}

bool ChannelSplitter::MayBeHeader() const {
  if (header_.size() > kMaxHeaderBytes) return false;
  std::string_view rest = header_;
  if (kHarmonyStart.starts_with(rest)) return true;
  // A <|start|> that ended the last message has been taken already.
  if (absl::ConsumePrefix(&rest, kHarmonyStart) || !is_first_) {
    if (kHarmonyRole.starts_with(rest)) return true;
    absl::ConsumePrefix(&rest, kHarmonyRole);
  }
  for (const std::string_view next : {kHarmonyChannel, kHarmonyRecipient, kHarmonyBody}) {
    if (next.starts_with(rest) || rest.starts_with(next)) return true;
  }
  return false;
}

void ChannelSplitter::BeginBody(std::string& reasoning, std::string& answer) {
  const std::string header = std::exchange(header_, {});
  const std::string_view recipient = WordAfter(kHarmonyRecipient, header);
  const std::string_view channel = WordAfter(kHarmonyChannel, header);
  nesting_ = {};
  if (!recipient.empty()) {
    state_ = State::kCall;
    absl::StrAppend(&answer, "<|channel|>commentary to=", recipient,
                    " <|constrain|>json<|message|>");
  } else if (channel == "analysis") {
    state_ = State::kAnalysis;
    if (std::exchange(has_reasoning_, true)) reasoning += '\n';
  } else {
    state_ = channel == "final" ? State::kFinal : State::kCommentary;
    if (std::exchange(has_text_, true)) answer += '\n';
  }
}

}  // namespace tandem
