#include "router/text/output/output_parser.h"

#include <utility>

#include "absl/strings/ascii.h"

namespace tandem {
namespace {

// One step of SplitMix64. absl::Hash would differ between routers.
uint64_t Mix(uint64_t state, uint64_t value) {
  uint64_t x = (state ^ value) + 0x9e3779b97f4a7c15;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

}  // namespace

uint64_t CallIdSeed(uint64_t seed, uint32_t choice, std::span<const TokenId> prompt) {
  uint64_t state = Mix(Mix(0, seed), choice);
  for (const TokenId token : prompt) state = Mix(state, token);
  return state;
}

OutputParser::OutputParser(const OutputPlan& plan, uint64_t call_id_seed, StopMatcher stops)
    : format_(plan.calls),
      calls_(plan.calls ? plan.calls->NewParser(plan.tools, plan.single_call) : nullptr),
      reasoning_calls_(plan),
      raw_(plan.raw),
      call_id_seed_(call_id_seed),
      framing_(plan.framing),
      reasoning_end_({framing_->think_close}),
      answer_frame_({framing_->answer_open, framing_->answer_close, framing_->reply_close}),
      stops_(std::move(stops)),
      state_(plan.reasoning == Reasoning::kPossible    ? State::kStart
             : plan.reasoning == Reasoning::kOpened    ? State::kReasoningStart
             : plan.reasoning == Reasoning::kContinued ? State::kReasoning
                                                       : State::kAnswer) {
  if (!framing_->has_channels) return;
  state_ = State::kAnswer;
  channels_ = ChannelSplitter(
      {.in_final = plan.reasoning == Reasoning::kNone, .constrained = plan.constrained});
}

OutputPiece OutputParser::Add(std::string_view text) { return Parse(text, /*at_end=*/false); }

OutputPiece OutputParser::Finish(std::string_view text) { return Parse(text, /*at_end=*/true); }

OutputPiece OutputParser::Parse(std::string_view text, bool at_end) {
  std::string raw_text;
  if (raw_) {
    raw_text = stops_.Add(text);
    if (at_end) raw_text += stops_.Finish();
    text = raw_text;
  }
  OutputPiece out;
  std::string_view rest = text;
  while (!rest.empty() && state_ != State::kAnswer) {
    if (TakeBeforeAnswer(rest.front(), out)) rest.remove_prefix(1);
  }
  if (channels_) {
    SplitChannels(rest, at_end, out);
  } else {
    AddAnswer(rest, out);
  }
  if (at_end || stops_.matched()) {
    if (state_ == State::kStart) AddAnswer(held_, out);
    if (state_ == State::kReasoning) {
      reasoning_calls_.Add(held_ + reasoning_end_.Finish(), out.reasoning);
      reasoning_calls_.End(out.reasoning);
    }
    held_.clear();
    FinishAnswer(out);
  }
  if (raw_) return {.text = std::move(raw_text)};
  for (CallPiece& call : out.calls) {
    if (!call.name.empty()) call.id = format_->CallId(Mix(call_id_seed_, call.index));
  }
  return out;
}

// Goes byte by byte, since reasoning may follow an answer, but must not follow a stop string.
void OutputParser::SplitChannels(std::string_view text, bool at_end, OutputPiece& out) {
  for (size_t i = 0; i < text.size() + (at_end ? 1 : 0); ++i) {
    if (!raw_ && stops_.matched()) return;
    std::string answer;
    if (i < text.size()) {
      channels_->Add(text[i], out.reasoning, answer);
    } else {
      channels_->Finish(out.reasoning, answer);
    }
    if (!answer.empty()) AddAnswer(answer, out);
  }
}

bool OutputParser::TakeBeforeAnswer(char c, OutputPiece& out) {
  if (state_ == State::kReasoning) {
    TakeReasoning(c, out);
    return true;
  }
  if (state_ != State::kStart) {
    if (c == '\n') return true;
    state_ = state_ == State::kReasoningStart ? State::kReasoning : State::kAnswer;
    return false;
  }
  if (c == framing_->think_open[matched_]) {
    ++matched_;
  } else if (matched_ > 0 || !absl::ascii_isspace(c) || held_.size() >= kMaxHeldBytes) {
    state_ = State::kAnswer;
    AddAnswer(std::exchange(held_, {}), out);
    return false;
  }
  held_ += c;
  if (matched_ == framing_->think_open.size()) {
    state_ = State::kReasoningStart;
    held_.clear();
    matched_ = 0;
  }
  return true;
}

void OutputParser::TakeReasoning(char c, OutputPiece& out) {
  std::string text;
  if (reasoning_end_.Add(c, text)) state_ = State::kAnswerStart;
  for (const char byte : text) {
    held_ += byte;
    if (byte != '\n' || held_.size() >= kMaxHeldBytes) {
      reasoning_calls_.Add(std::exchange(held_, {}), out.reasoning);
    }
  }
  if (state_ == State::kAnswerStart) reasoning_calls_.End(out.reasoning);
}

void OutputParser::AddAnswer(std::string_view text, OutputPiece& out) {
  std::string unframed;
  if (framing_->frames_answer()) {
    for (const char c : text) answer_frame_.Add(c, unframed);
    text = unframed;
  }
  FindCalls(raw_ ? std::string(text) : stops_.Add(text), out);
}

void OutputParser::FinishAnswer(OutputPiece& out) {
  std::string held = answer_frame_.Finish();
  if (!raw_) {
    held = stops_.Add(held);
    held += stops_.Finish();
  }
  FindCalls(held, out);
  if (calls_) calls_->Finish(out);
  if (!out.calls.empty()) {
    reasoning_calls_.Release(out.reasoning);
    return;
  }
  out.calls = reasoning_calls_.Take();
  called_in_reasoning_ |= !out.calls.empty();
}

void OutputParser::FindCalls(std::string_view text, OutputPiece& out) {
  if (calls_) {
    calls_->Add(text, out);
    if (!out.calls.empty()) reasoning_calls_.Release(out.reasoning);
  } else {
    out.text += text;
  }
}

}  // namespace tandem
