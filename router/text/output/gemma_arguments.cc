#include "router/text/output/gemma_arguments.h"

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "router/text/output/argument_value.h"
#include "router/text/output/tool_format.h"

namespace tandem {
namespace {

constexpr std::string_view kStringMark = R"(<|"|>)";

}  // namespace

GemmaArguments::Progress GemmaArguments::Step(std::string_view& rest, std::string& json) {
  const char c = rest.front();
  switch (state_) {
    case State::kBetween:
      return StepBetween(rest, json);
    case State::kBareKey:
      if (c == '<') return Progress::kBroken;
      if (c == ':') {
        json += '"';
        state_ = State::kBetween;
        return Progress::kGoesOn;
      }
      AppendEscaped({&c, 1}, json);
      break;
    case State::kScalar:
      if (c == '<' || scalar_.size() >= kMaxHeldBytes) {
        json += scalar_;
        return Progress::kBroken;
      }
      if (absl::StrContains(",]}", c)) {
        EndScalar(json);
        return Progress::kGoesOn;
      }
      scalar_ += c;
      break;
    case State::kMarkedString:
      if (absl::ConsumePrefix(&rest, kStringMark)) {
        json += '"';
        state_ = State::kBetween;
        return Progress::kGoesOn;
      }
      if (kStringMark.starts_with(rest)) return Progress::kWaits;
      AppendEscaped({&c, 1}, json);
      break;
    case State::kJsonString:
      json += c;
      if (c == '"' && !escaped_) state_ = State::kBetween;
      escaped_ = !escaped_ && c == '\\';
      break;
  }
  rest.remove_prefix(1);
  return Progress::kGoesOn;
}

GemmaArguments::Progress GemmaArguments::StepBetween(std::string_view& rest, std::string& json) {
  const char c = rest.front();
  if (absl::ConsumePrefix(&rest, kStringMark)) {
    json += '"';
    state_ = State::kMarkedString;
    return Progress::kGoesOn;
  }
  if (c == '<') return kStringMark.starts_with(rest) ? Progress::kWaits : Progress::kBroken;
  if (c == '"') {
    json += c;
    state_ = State::kJsonString;
  } else if (c == '}' || c == ']') {
    json += c;
    open_.pop_back();
  } else if (c == ',' || c == ':') {
    json.append({c, ' '});
    expects_key_ = c == ',' && open_.back() == '{';
  } else if ((c == '{' || c == '[') && !expects_key_) {
    json += c;
    open_ += c;
    expects_key_ = c == '{';
  } else if (!absl::ascii_isspace(c)) {
    if (expects_key_) json += '"';
    state_ = expects_key_ ? State::kBareKey : State::kScalar;
    return Progress::kGoesOn;
  }
  rest.remove_prefix(1);
  return open_.empty() ? Progress::kClosed : Progress::kGoesOn;
}

// What is no JSON value is a string that lacks its marks. Early templates write null as None.
void GemmaArguments::EndScalar(std::string& json) {
  ArgumentValue value(kAnyKind, /*python_literals=*/true);
  for (const char c : absl::StripTrailingAsciiWhitespace(scalar_)) value.Add(c, json);
  value.End(json);
  scalar_.clear();
  state_ = State::kBetween;
}

}  // namespace tandem
