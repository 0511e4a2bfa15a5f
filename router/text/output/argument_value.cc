#include "router/text/output/argument_value.h"

#include <map>
#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "router/text/output/tool_format.h"

namespace tandem {
namespace {

constexpr Kinds kInteger = 2, kFraction = 4, kBoolean = 8, kNull = 16, kArray = 32, kObject = 64;

Kinds KindsNamed(const Json& name) {
  for (const auto& [known, kinds] : {std::pair{"string", kStringKind},
                                     {"integer", kInteger},
                                     {"number", kInteger | kFraction},
                                     {"boolean", kBoolean},
                                     {"null", kNull},
                                     {"array", kArray},
                                     {"object", kObject}}) {
    if (name == known) return kinds;
  }
  return kAnyKind;
}

Kinds KindOf(const Json& value) {
  return value.is_number_integer() ? kInteger : KindsNamed(value.type_name());
}

// The kinds of value, other than an unquoted string, that can begin with `c`. The capitals begin
// Python's True, False and None.
Kinds KindsBeginningWith(char c) {
  if (c == '-' || absl::ascii_isdigit(c)) return kInteger | kFraction;
  if (absl::StrContains("tfTF", c)) return kBoolean;
  if (absl::StrContains("nN", c)) return kNull;
  return c == '[' ? kArray : c == '{' ? kObject : 0;
}

class SchemaWalk {
 public:
  explicit SchemaWalk(const Json& root) : root_(root) {}

  // The kinds that `schema` allows for its value or, with a `key`, for that property of it.
  Kinds Allowed(const Json& schema, const std::string* key) {
    if (!schema.is_object() || --steps_left_ < 0) return kAnyKind;
    const auto allowed = [&](const Json& part) { return Allowed(part, key); };
    Kinds kinds = key ? OfProperty(schema, *key) : Declared(schema);
    kinds &= allowed(Target(Field(schema, "$ref")));
    kinds &= AnyOf(Field(schema, "anyOf"), allowed) & AnyOf(Field(schema, "oneOf"), allowed);
    for (const Json& part : Field(schema, "allOf")) kinds &= allowed(part);
    return !key && Field(schema, "nullable") == true ? kinds | kNull : kinds;
  }

 private:
  const Json& Field(const Json& object, const std::string& name) const {
    const auto found = object.find(name);
    return found == object.end() ? null_ : *found;
  }

  // Iterating gives a list's items, a lone value itself, and nothing for null.
  template <class Function>
  static Kinds AnyOf(const Json& list, Function kinds_of) {
    Kinds kinds = 0;
    for (const Json& item : list) kinds |= kinds_of(item);
    return list.empty() ? kAnyKind : kinds;
  }

  Kinds Declared(const Json& schema) {
    const auto [known, is_new] = declared_.try_emplace(&schema, kAnyKind);
    if (is_new) {
      known->second = AnyOf(Field(schema, "type"), KindsNamed) &
                      AnyOf(Field(schema, "enum"), KindOf) &
                      (schema.contains("const") ? KindOf(schema["const"]) : kAnyKind);
    }
    return known->second;
  }

  Kinds OfProperty(const Json& schema, const std::string& key) {
    const Json& named = Field(Field(schema, "properties"), key);
    return Allowed(named.is_null() ? Field(schema, "additionalProperties") : named, nullptr);
  }

  const Json& Target(const Json& reference) const {
    if (!reference.is_string()) return null_;
    try {
      return root_.at(Json::json_pointer(reference.get<std::string>().erase(0, 1)));
    } catch (const Json::exception&) {
      return null_;
    }
  }

  const Json& root_;
  const Json null_;
  int steps_left_ = 256;                   // References may form a circle.
  std::map<const Json*, Kinds> declared_;  // So that a circle reads a long enum only once.
};

std::string_view FromPython(std::string_view text) {
  return text == "True" ? "true" : text == "False" ? "false" : text == "None" ? "null" : text;
}

// The result is empty for a quoted string, and for what is not JSON.
Kinds KindOfText(std::string_view text) {
  if (!IsJson(text)) return 0;
  const Kinds kinds = KindsBeginningWith(text.front());
  if ((kinds & kInteger) == 0) return kinds;
  return text.find_first_of(".eE") == text.npos ? kInteger : kFraction;
}

}  // namespace

// The library would also take a byte-order mark, and stop at a NUL.
bool IsJson(std::string_view text) {
  return !text.starts_with('\xEF') && !absl::StrContains(text, '\0') && Json::accept(text);
}

Kinds KindsOfProperty(const Json& schema, const std::string& key) {
  const Kinds kinds = SchemaWalk(schema).Allowed(schema, &key);
  return kinds == 0 ? kAnyKind : kinds;
}

void AppendEscaped(std::string_view text, std::string& json) {
  for (const char c : text) {
    if (const size_t at = std::string_view("\"\\\b\f\n\r\t").find(c); at != text.npos) {
      json.append({'\\', "\"\\bfnrt"[at]});
    } else if (static_cast<unsigned char>(c) < 0x20) {
      absl::StrAppendFormat(&json, "\\u%04x", c);
    } else {
      json += c;
    }
  }
}

void ArgumentValue::Add(char c, std::string& json) {
  const bool may_be_string = (kinds_ & kStringKind) != 0;
  if (state_ == State::kStart) {
    if (may_be_string && (kinds_ & KindsBeginningWith(c)) == 0) {
      BeginString(json);
    } else if (!absl::ascii_isspace(c)) {
      state_ = State::kHeld;
      is_json_ = kinds_ != kAnyKind && absl::StrContains("[{\"", c);
    }
  }
  if (state_ == State::kString) return AppendEscaped({&c, 1}, json);
  held_ += c;
  if (is_json_) nesting_.Add(c);
  if (c == '\n') nesting_ = {};  // No JSON string holds a newline, so a closing quote was missing.
  if (state_ == State::kPassing) {
    json += c;
  } else if (held_.size() >= kMaxHeldBytes && is_json_) {
    state_ = State::kPassing;
    json += held_;
  } else if (held_.size() >= kMaxHeldBytes) {
    BeginString(json);
  }
}

bool ArgumentValue::End(std::string& json) {
  if (state_ == State::kPassing) return IsJson(held_);
  if (state_ != State::kString) {
    std::string_view text = absl::StripAsciiWhitespace(held_);
    if (python_literals_) text = FromPython(text);
    if ((kinds_ & kStringKind) == 0 ? IsJson(text) : (kinds_ & KindOfText(text)) != 0) {
      json += text;
      return true;
    }
    BeginString(json);
  }
  json += '"';
  return true;
}

void ArgumentValue::BeginString(std::string& json) {
  state_ = State::kString;
  json += '"';
  AppendEscaped(std::exchange(held_, {}), json);
}

}  // namespace tandem
