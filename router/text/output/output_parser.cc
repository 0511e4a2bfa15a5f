#include "router/text/output/output_parser.h"

#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"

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

OutputParser::OutputParser(const OutputPlan& plan, uint64_t call_id_seed)
    : calls_(plan.calls ? plan.calls->NewParser(plan.tools, plan.single_call) : nullptr),
      raw_(plan.raw),
      call_id_seed_(call_id_seed),
      state_(plan.reasoning == Reasoning::kPossible    ? State::kStart
             : plan.reasoning == Reasoning::kOpened    ? State::kReasoningStart
             : plan.reasoning == Reasoning::kContinued ? State::kReasoning
                                                       : State::kAnswer) {}

OutputPiece OutputParser::Add(std::string_view text) { return Parse(text, /*at_end=*/false); }

OutputPiece OutputParser::Finish(std::string_view text) { return Parse(text, /*at_end=*/true); }

OutputPiece OutputParser::Parse(std::string_view text, bool at_end) {
  OutputPiece out;
  std::string_view rest = text;
  while (!rest.empty() && state_ != State::kAnswer) {
    if (TakeBeforeAnswer(rest.front(), out)) rest.remove_prefix(1);
  }
  AddAnswer(rest, out);
  if (at_end) {
    if (state_ == State::kStart) AddAnswer(held_, out);
    if (state_ == State::kReasoning) out.reasoning += held_;
    held_.clear();
    if (calls_) calls_->Finish(out);
  }
  if (raw_) return {.text = std::string(text)};
  for (CallPiece& call : out.calls) {
    if (!call.name.empty()) call.id = absl::StrFormat("call_%016x", Mix(call_id_seed_, call.index));
  }
  return out;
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
  if (c == kThinkOpen[matched_]) {
    ++matched_;
  } else if (matched_ > 0 || !absl::ascii_isspace(c) || held_.size() >= kMaxHeldBytes) {
    state_ = State::kAnswer;
    AddAnswer(std::exchange(held_, {}), out);
    return false;
  }
  held_ += c;
  if (matched_ == kThinkOpen.size()) {
    state_ = State::kReasoningStart;
    held_.clear();
    matched_ = 0;
  }
  return true;
}

void OutputParser::TakeReasoning(char c, OutputPiece& out) {
  if (matched_ > 0 && c != kThinkClose[matched_]) {
    out.reasoning += std::exchange(held_, {});
    matched_ = 0;
  }
  held_ += c;
  if (c == kThinkClose[matched_]) {
    if (++matched_ == kThinkClose.size()) state_ = State::kAnswerStart;
  } else if (c != '\n' || held_.size() >= kMaxHeldBytes) {
    out.reasoning += std::exchange(held_, {});
  }
}

void OutputParser::AddAnswer(std::string_view text, OutputPiece& out) {
  if (calls_) {
    calls_->Add(text, out);
  } else {
    out.text += text;
  }
}

}  // namespace tandem
