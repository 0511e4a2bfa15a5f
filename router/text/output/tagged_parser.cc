// The parser of a CallSyntax.

#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "router/text/output/argument_value.h"
#include "router/text/output/call_syntax.h"
#include "router/text/output/gemma_arguments.h"

namespace tandem {
namespace {

using Typing = ParameterSyntax::Typing;

constexpr size_t kMaxTagBytes = 1024;

// Whether a text begins with a tag. More text can change only the verdict kMaybe.
struct TagMatch {
  enum Verdict { kNo, kMaybe, kYes };

  Verdict verdict = kNo;
  size_t size = 0;
  std::string_view name;
  std::string_view key;
  std::string_view type;
};

// Whether `c` can be part of a placeholder such as {key}. `next` is the byte that follows the
// placeholder in its tag.
bool FieldHolds(std::string_view field, char c, char next) {
  if (field == "{key}") return c != next && c != '<' && c != '\n';
  if (field == "{index}") return absl::ascii_isdigit(c);
  return absl::ascii_isalnum(c) || c == '_' || c == '-' || c == '.';
}

// A tag that ends in white space matches only once something else has come.
TagMatch MatchTag(std::string_view tag, std::string_view text) {
  const TagMatch unfinished = {text.size() < kMaxTagBytes ? TagMatch::kMaybe : TagMatch::kNo};
  text = text.substr(0, kMaxTagBytes);
  TagMatch match = {TagMatch::kYes};
  for (size_t& at = match.size; !tag.empty();) {
    const std::string_view part = tag.substr(0, tag.front() == '{' ? tag.find('}') + 1 : 1);
    tag.remove_prefix(part.size());
    const size_t begin = at;
    if (part == "\n" || part == "~") {
      while (at < text.size() && absl::ascii_isspace(text[at])) ++at;
    } else if (part.size() > 1) {
      while (at < text.size() && FieldHolds(part, text[at], tag.empty() ? '<' : tag.front())) ++at;
      const std::string_view value = text.substr(begin, at - begin);
      if (part == "{name}") match.name = value;
      if (part == "{key}") match.key = value;
      if (part == "{type}") match.type = value;
    } else if (at < text.size()) {
      if (text[at++] != part.front()) return {};
      continue;
    }
    if (at == text.size()) return unfinished;
  }
  return match;
}

class TaggedCallParser : public CallParser {
 public:
  TaggedCallParser(const CallSyntax& syntax, std::span<const Tool> tools, bool single_call)
      : syntax_(syntax), single_call_(single_call), heads_{absl::StrCat(syntax.head, "~")} {
    if (!syntax.section_open.empty())
      heads_.push_back(absl::StrCat(syntax.section_open, heads_[0]));
    if (!syntax.short_head.empty()) heads_.push_back(absl::StrCat(syntax.short_head, "~"));
    if (!syntax.id_open.empty()) {
      const std::string name_and_id = absl::StrCat("{name}", syntax.id_open, "{id}");
      heads_.push_back(absl::StrReplaceAll(heads_[0], {{"{name}", name_and_id}}));
    }
    if (syntax.parameters) {
      value_ends_ = {absl::StrCat(syntax.parameters->padding, syntax.parameters->close),
                     std::string(syntax.parameters->close)};
    }
    for (const Tool& tool : tools) schemas_[tool.name] = tool.schema;
  }

  void Add(std::string_view text, OutputPiece& out) override {
    unread_ += text;
    std::string_view rest = unread_;
    while (!rest.empty() && Step(rest, out)) {
    }
    unread_.erase(0, unread_.size() - rest.size());
  }

  // Within a call, half a tag is dropped.
  void Finish(OutputPiece& out) override {
    at_end_ = true;
    Add("", out);
    if (!after_call_) out.text += space_;
    space_.clear();
    unread_.clear();
  }

  bool has_whole_calls() const override { return calls_ > 0 && whole_calls_ == calls_; }
  bool done() const override { return state_ == State::kDone; }

 private:
  enum class State { kText, kObject, kParameters, kValueStart, kValue, kTail, kDone };

  // Takes from `rest` or changes the state. Returns false if it must see more first.
  bool Step(std::string_view& rest, OutputPiece& out) {
    switch (state_) {
      case State::kText:
        return StepText(rest, out);
      case State::kObject:
        return syntax_.gemma_notation ? StepGemmaObject(rest, out) : StepObject(rest, out);
      case State::kParameters:
        return StepParameters(rest, out);
      case State::kValueStart:
        absl::ConsumePrefix(&rest, syntax_.parameters->padding);
        state_ = State::kValue;
        return true;
      case State::kValue:
        return StepValue(rest, out);
      case State::kTail: {
        const TagMatch tail = MatchTag(syntax_.tail, rest);
        if (tail.verdict == TagMatch::kMaybe) return false;
        rest.remove_prefix(tail.size);
        EndCall();
        return true;
      }
      case State::kDone:
        rest = {};
    }
    return true;
  }

  bool StepText(std::string_view& rest, OutputPiece& out) {
    if (rest.front() == syntax_.head.front()) {
      if (after_call_ && !syntax_.section_close.empty()) {
        const TagMatch close = MatchTag(syntax_.section_close, rest);
        if (close.verdict == TagMatch::kMaybe) return false;
        if (close.verdict == TagMatch::kYes) {
          rest.remove_prefix(close.size);
          space_.clear();
          return true;
        }
      }
      for (const std::string& tag : heads_) {
        const TagMatch head = MatchTag(tag, rest);
        if (head.verdict == TagMatch::kMaybe && !at_end_) return false;
        if (head.verdict == TagMatch::kYes && rest[head.size] == (syntax_.parameters ? '<' : '{') &&
            BeginCall(head.name, out)) {
          rest.remove_prefix(head.size);
          return true;
        }
      }
    }
    space_ += rest.front();
    if (!absl::ascii_isspace(rest.front()) || space_.size() >= kMaxHeldBytes) {
      out.text += calls_ > 0 && !has_text_ ? absl::StripLeadingAsciiWhitespace(space_) : space_;
      space_.clear();
      has_text_ = true;
      after_call_ = false;
    }
    rest.remove_prefix(1);
    return true;
  }

  // Returns false if there is no such tool.
  bool BeginCall(std::string_view name, OutputPiece& out) {
    auto tool = schemas_.find(absl::StripPrefix(name, syntax_.name_prefix));
    if (tool == schemas_.end()) tool = schemas_.find(name);
    if (tool == schemas_.end()) return false;
    space_.clear();
    out.calls.push_back({.index = calls_++, .name = tool->first});
    object_.clear();
    nesting_ = {};
    gemma_arguments_ = {};
    state_ = State::kObject;
    if (!syntax_.parameters) return true;
    schema_ = ParseJson(tool->second, tool->first).value_or(Json());
    has_parameters_ = false;
    valid_ = true;
    state_ = State::kParameters;
    Arguments(out) += '{';
    return true;
  }

  // The call has been announced, so even arguments that are not JSON are passed on.
  bool StepObject(std::string_view& rest, OutputPiece& out) {
    const char c = rest.front();
    if (c == '<' && !nesting_.in_string) {
      EndArguments(/*whole=*/false);
      return true;
    }
    rest.remove_prefix(1);
    Arguments(out) += c;
    object_ += c;
    nesting_.Add(c);
    if (nesting_.depth == 0) EndArguments(IsJson(object_));
    return true;
  }

  bool StepGemmaObject(std::string_view& rest, OutputPiece& out) {
    using Progress = GemmaArguments::Progress;
    std::string json;
    const Progress progress = gemma_arguments_.Step(rest, json);
    if (!json.empty()) Arguments(out) += json;
    object_ += json;
    if (progress == Progress::kClosed || progress == Progress::kBroken) {
      EndArguments(progress == Progress::kClosed && IsJson(object_));
    }
    return progress != Progress::kWaits;
  }

  bool StepParameters(std::string_view& rest, OutputPiece& out) {
    if (absl::ascii_isspace(rest.front())) {
      rest.remove_prefix(1);
      return true;
    }
    const TagMatch open = MatchTag(syntax_.parameters->open, rest);
    const TagMatch end = MatchTag(syntax_.parameters->end, rest);
    if (open.verdict == TagMatch::kYes) {
      BeginValue(open, Arguments(out));
      rest.remove_prefix(open.size);
    } else if (end.verdict == TagMatch::kYes) {
      Arguments(out) += '}';
      rest.remove_prefix(end.size);
      EndArguments(valid_);
    } else if (open.verdict == TagMatch::kNo && end.verdict == TagMatch::kNo) {
      EndArguments(/*whole=*/false);
    } else {
      return false;
    }
    return true;
  }

  void BeginValue(const TagMatch& open, std::string& arguments) {
    std::string key(open.key);
    if (syntax_.parameters->escaped_keys) {
      absl::StrReplaceAll({{"&quot;", "\""}, {"&amp;", "&"}}, &key);
    }
    arguments += std::exchange(has_parameters_, true) ? ", \"" : "\"";
    AppendEscaped(key, arguments);
    arguments += "\": ";
    const Kinds kinds = open.type.empty() ? KindsOfProperty(schema_, key)
                        : open.type == "true" || open.type == "string" ? kStringKind
                                                                       : kAnyKind & ~kStringKind;
    value_ = ArgumentValue(kinds, syntax_.parameters->typing == Typing::kSchemaOrPython);
    state_ = State::kValueStart;
  }

  bool StepValue(std::string_view& rest, OutputPiece& out) {
    if (!value_.in_json_string() || rest.front() == '\n') {
      for (const std::string& end : value_ends_) {
        if (absl::ConsumePrefix(&rest, end)) {
          valid_ &= value_.End(Arguments(out));
          state_ = State::kParameters;
          return true;
        }
        if (end.starts_with(rest)) return false;
      }
    }
    std::string json;
    value_.Add(rest.front(), json);
    if (!json.empty()) Arguments(out) += json;
    rest.remove_prefix(1);
    return true;
  }

  void EndArguments(bool whole) {
    whole_calls_ += whole;
    state_ = State::kTail;
    after_call_ = true;
    if (syntax_.tail.empty()) EndCall();
  }

  void EndCall() { state_ = single_call_ ? State::kDone : State::kText; }

  // The arguments of the latest call in `out`.
  std::string& Arguments(OutputPiece& out) const {
    if (out.calls.empty()) out.calls.push_back({.index = calls_ - 1});
    return out.calls.back().arguments;
  }

  const CallSyntax& syntax_;
  const bool single_call_;
  std::vector<std::string> heads_;  // Each spelling of a call's head, also as a section's first.
  std::vector<std::string> value_ends_;
  absl::flat_hash_map<std::string, std::string> schemas_;  // By the tool's name.

  State state_ = State::kText;
  std::string unread_;  // Input that is held back, since it may be the start of a tag.
  bool at_end_ = false;
  std::string space_;  // White space that is held back: it is text unless a call follows.
  bool has_text_ = false;
  bool after_call_ = false;  // No text has followed the latest call.
  int calls_ = 0;
  int whole_calls_ = 0;

  // The state of a call whose arguments are an object.
  std::string object_;  // As JSON.
  JsonNesting nesting_;
  GemmaArguments gemma_arguments_;

  // The state of a call whose arguments are tagged parameters.
  Json schema_;
  ArgumentValue value_;
  bool has_parameters_ = false;
  bool valid_ = true;
};

}  // namespace

std::unique_ptr<CallParser> NewTaggedCallParser(const CallSyntax& syntax,
                                                std::span<const Tool> tools, bool single_call) {
  return std::make_unique<TaggedCallParser>(syntax, tools, single_call);
}

}  // namespace tandem
