#include "router/text/output/json_parser.h"

#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "router/text/json_nesting.h"
#include "router/text/output/argument_value.h"

namespace tandem {
namespace {

using Names = absl::flat_hash_set<std::string>;

bool IsJsonObject(std::string_view text) {
  return absl::StripLeadingAsciiWhitespace(text).starts_with('{') && IsJson(text);
}

// Reads a call's object until it is known to be a call or not to be one.
class CallHead {
 public:
  enum class Verdict {
    kUndecided,
    kNoCall,
    kArgumentsBegin,  // The name came first, and the last byte opened the arguments.
    kWholeCall,       // The last byte closed the object.
  };

  explicit CallHead(bool may_have_id = false) : may_have_id_(may_have_id) {}

  Verdict Add(char c, const Names& tools) {
    const JsonNesting before = nesting_;
    nesting_.Add(c);
    if (before.depth > 1) {
      arguments_ += c;
      return before.in_string || c != '<' ? Verdict::kUndecided : Verdict::kNoCall;
    }
    outline_ += c;
    if (before.in_string) {
      return nesting_.in_string || !in_key_ || EndKey() ? Verdict::kUndecided : Verdict::kNoCall;
    }
    if (c == '{' && before.depth == 1) {
      if (!arguments_.empty() || !IsArgumentsKey(key_)) return Verdict::kNoCall;
      outline_ += '}';
      arguments_ = "{";
      return ReadOutline(outline_ + '}', tools) ? Verdict::kArgumentsBegin : Verdict::kUndecided;
    }
    if (c == '}') {
      return ReadOutline(outline_, tools) && IsJsonObject(arguments_) ? Verdict::kWholeCall
                                                                      : Verdict::kNoCall;
    }
    if (c == '{' || c == ',' || c == ':') {
      in_key_ = c != ':';
    } else if (c == '"') {
      string_begin_ = outline_.size();
    } else if (!absl::ascii_isspace(c)) {
      return Verdict::kNoCall;
    }
    return Verdict::kUndecided;
  }

  const std::string& name() const { return name_; }
  const std::string& arguments() const { return arguments_; }

 private:
  static bool IsArgumentsKey(std::string_view key) {
    return key == "arguments" || key == "parameters";
  }

  // Whether a call may have the key that has just ended.
  bool EndKey() {
    key_ = outline_.substr(string_begin_, outline_.size() - 1 - string_begin_);
    if (IsArgumentsKey(key_)) return !std::exchange(has_arguments_, true);
    if (key_ == "name") return !std::exchange(has_name_, true);
    if (key_ == "id") return std::exchange(may_have_id_, false);
    return key_ == "type" && !std::exchange(has_type_, true);
  }

  bool ReadOutline(std::string_view outline, const Names& tools) {
    const Json object = Json::parse(outline, nullptr, /*allow_exceptions=*/false);
    if (!object.is_object() || !has_name_) return false;
    // Add has checked that every value but the arguments is a string.
    name_ = object.value("name", "");
    if (object.value("type", "function") != "function") return false;
    if (arguments_.empty())
      arguments_ = object.value("arguments", object.value("parameters", "{}"));
    return tools.contains(name_);
  }

  bool may_have_id_;
  JsonNesting nesting_;
  std::string outline_;  // The object, with {} in place of its arguments.
  std::string arguments_;
  std::string name_;
  std::string key_;          // The latest key.
  size_t string_begin_ = 0;  // Where in outline_ the latest string began.
  bool in_key_ = false;
  bool has_name_ = false;
  bool has_type_ = false;
  bool has_arguments_ = false;
};

class JsonCallParser : public CallParser {
 public:
  JsonCallParser(JsonCallSyntax syntax, std::span<const Tool> tools, bool single_call)
      : syntax_(syntax), single_call_(single_call) {
    for (const Tool& tool : tools) names_.insert(tool.name);
  }

  void Add(std::string_view text, OutputPiece& out) override {
    for (const char c : text) {
      if (held_.size() >= kMaxHeldBytes) {
        Release(out);
        state_ = single_call_ && calls_ > 0 ? State::kDone : State::kText;
      }
      while (!Take(c, out)) {
      }
    }
  }

  void Finish(OutputPiece& out) override {
    const bool only_call_syntax = state_ == State::kObjectEnd || state_ == State::kInList ||
                                  state_ == State::kCloseMarker ||
                                  (state_ == State::kText && after_call_);
    if (!only_call_syntax) Release(out);
    held_.clear();
  }

  bool has_whole_calls() const override { return calls_ > 0 && whole_calls_ == calls_; }
  bool done() const override { return state_ == State::kDone; }

 private:
  enum class State {
    kText,
    kOpenMarker,
    kBeforeObject,
    kHead,
    kArguments,
    kObjectEnd,
    kId,      // After the arguments and a comma.
    kInList,  // After a call in an array.
    kCloseMarker,
    kDone,
  };

  // Returns false if the state changed and the new one must take `c`.
  bool Take(char c, OutputPiece& out) {
    switch (state_) {
      case State::kText:
        return TakeText(c, out);
      case State::kOpenMarker:
        if (c != syntax_.open[matched_]) return Abandon(out);
        held_ += c;
        if (++matched_ == syntax_.open.size()) state_ = State::kBeforeObject;
        in_list_ = false;
        return true;
      case State::kBeforeObject:
        return TakeBeforeObject(c, out);
      case State::kHead:
        return TakeHead(c, out);
      case State::kArguments:
        return TakeArguments(c, out);
      case State::kObjectEnd:
        if (absl::ascii_isspace(c)) return true;
        if (c == ',' && syntax_.ids) {
          state_ = State::kId;
          nesting_ = {.depth = 1};
          return true;
        }
        EndObject();
        return c == '}';
      case State::kId:
        nesting_.Add(c);
        if (nesting_.depth == 0) EndObject();
        return true;
      case State::kInList:
        return TakeInList(c);
      case State::kCloseMarker:
        return TakeCloseMarker(c);
      case State::kDone:
        return true;
    }
    return true;
  }

  bool TakeText(char c, OutputPiece& out) {
    if (c == syntax_.open.front()) {
      state_ = State::kOpenMarker;
      matched_ = 0;
      return false;
    }
    if (syntax_.bare && c == '{' && (after_call_ || !has_text_)) return BeginObject();
    held_ += c;
    if (!absl::ascii_isspace(c) && !(syntax_.bare && after_call_ && c == ';')) Release(out);
    return true;
  }

  bool TakeBeforeObject(char c, OutputPiece& out) {
    if (c == '{') return BeginObject();
    if (c == ']' && in_list_) {
      // An empty list is how a model says that it makes no call.
      held_.clear();
      EndObject();
      return false;
    }
    if (c == '[' && syntax_.lists && !in_list_) {
      in_list_ = true;
    } else if (!absl::ascii_isspace(c)) {
      return Abandon(out);
    }
    held_ += c;
    return true;
  }

  bool TakeInList(char c) {
    if (absl::ascii_isspace(c)) return true;
    if (c == ',' || c == '{') {
      state_ = single_call_ ? State::kDone : State::kBeforeObject;
      return c == ',';
    }
    state_ = State::kCloseMarker;
    if (syntax_.close.empty()) EndCall();
    return c == ']';
  }

  bool BeginObject() {
    state_ = State::kHead;
    head_ = CallHead(syntax_.ids);
    return false;
  }

  bool TakeHead(char c, OutputPiece& out) {
    const CallHead::Verdict verdict = head_.Add(c, names_);
    if (verdict == CallHead::Verdict::kNoCall) return Abandon(out);
    held_ += c;
    if (verdict == CallHead::Verdict::kUndecided) return true;
    held_.clear();
    out.calls.push_back({.index = calls_++, .name = head_.name(), .arguments = head_.arguments()});
    if (verdict == CallHead::Verdict::kWholeCall) {
      ++whole_calls_;
      EndObject();
    } else {
      state_ = State::kArguments;
      arguments_ = head_.arguments();
      nesting_ = {.depth = 1};
    }
    return true;
  }

  // The call has been announced, so even arguments that are not JSON are passed on.
  bool TakeArguments(char c, OutputPiece& out) {
    if (!nesting_.in_string && syntax_.close.starts_with(c)) {
      EndObject();
      return false;
    }
    if (out.calls.empty()) out.calls.push_back({.index = calls_ - 1});
    out.calls.back().arguments += c;
    arguments_ += c;
    nesting_.Add(c);
    if (nesting_.depth == 0) {
      whole_calls_ += IsJsonObject(arguments_);
      state_ = State::kObjectEnd;
    }
    return true;
  }

  void EndObject() {
    matched_ = 0;
    state_ = in_list_ ? State::kInList : State::kCloseMarker;
    if (syntax_.close.empty() && !in_list_) EndCall();
  }

  bool TakeCloseMarker(char c) {
    if (c == syntax_.close[matched_]) {
      held_ += c;
      if (++matched_ == syntax_.close.size()) {
        held_.clear();
        EndCall();
      }
      return true;
    }
    if (matched_ == 0 && absl::ascii_isspace(c)) {
      held_ += c;
      return true;
    }
    // The marker is missing. Its first byte alone may be the start of the next call.
    EndCall();
    if (done()) {
      held_.clear();
    } else if (matched_ > 0) {
      state_ = matched_ == 1 ? State::kOpenMarker : State::kText;
      after_call_ = matched_ == 1;
    }
    return false;
  }

  void EndCall() {
    state_ = single_call_ && calls_ > 0 ? State::kDone : State::kText;
    after_call_ = true;
  }

  // What looked like the start of a call is text.
  bool Abandon(OutputPiece& out) {
    Release(out);
    state_ = State::kText;
    return false;
  }

  void Release(OutputPiece& out) {
    out.text += calls_ > 0 && !has_text_ ? absl::StripLeadingAsciiWhitespace(held_) : held_;
    held_.clear();
    has_text_ = true;
    after_call_ = false;
  }

  const JsonCallSyntax syntax_;
  const bool single_call_;
  Names names_;

  State state_ = State::kText;
  std::string held_;    // Text, unless it turns out to be a call or the space around one.
  size_t matched_ = 0;  // How many bytes of a marker have matched so far.
  bool has_text_ = false;
  bool after_call_ = false;  // No text has followed the latest call.
  bool in_list_ = false;     // A [ has followed the latest opening marker.
  CallHead head_;
  std::string arguments_;  // The arguments of the call in progress.
  JsonNesting nesting_;    // Follows the strings and braces of arguments_.
  int calls_ = 0;
  int whole_calls_ = 0;
};

}  // namespace

std::unique_ptr<CallParser> NewJsonCallParser(JsonCallSyntax syntax, std::span<const Tool> tools,
                                              bool single_call) {
  return std::make_unique<JsonCallParser>(syntax, tools, single_call);
}

}  // namespace tandem
