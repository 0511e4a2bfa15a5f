#include "router/api/dialect/json_field.h"

#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "router/api/dialect/field_errors.h"

namespace tandem {
namespace {

constexpr size_t kMaxQuotedBytes = 200;

std::string Shortened(std::string_view text) {
  return absl::StrCat(text.substr(0, kMaxQuotedBytes), text.size() > kMaxQuotedBytes ? "..." : "");
}

// The value of a whole number that fits int64_t. Written as a float, it must be exact.
std::optional<int64_t> WholeNumber(const Json& value) {
  if (value.is_number_float()) {
    const double number = value.get<double>();
    if (number != std::trunc(number) || std::abs(number) > 0x1p53) return std::nullopt;
    return static_cast<int64_t>(number);
  }
  if (!value.is_number()) return std::nullopt;
  if (value.is_number_unsigned() && !std::in_range<int64_t>(value.get<uint64_t>())) {
    return std::nullopt;
  }
  return value.get<int64_t>();
}

constexpr size_t kEscapeBytes = 6;  // Of \uXXXX.

enum class Surrogate { kNone, kHigh, kLow };

// Which half of a surrogate pair `text` begins with, as an escape.
Surrogate LeadingSurrogate(std::string_view text) {
  if (text.size() < kEscapeBytes || !text.starts_with("\\u")) return Surrogate::kNone;
  const std::string_view digits = text.substr(2, 4);
  uint32_t unit = 0;
  if (!absl::SimpleHexAtoi(digits, &unit) || unit < 0xD800 || unit > 0xDFFF) {
    return Surrogate::kNone;
  }
  return unit < 0xDC00 ? Surrogate::kHigh : Surrogate::kLow;
}

// A copy of `json` with U+FFFD for each lone surrogate, or nothing if it has none.
std::optional<std::string> MendSurrogates(std::string_view json) {
  std::optional<std::string> mended;
  for (size_t at = json.find('\\'); at != json.npos; at = json.find('\\', at + 2)) {
    const Surrogate half = LeadingSurrogate(json.substr(at));
    if (half == Surrogate::kNone) continue;
    if (half == Surrogate::kHigh &&
        LeadingSurrogate(json.substr(at + kEscapeBytes)) == Surrogate::kLow) {
      at += kEscapeBytes;
      continue;
    }
    if (!mended) mended.emplace(json);
    mended->replace(at, kEscapeBytes, "\\ufffd");
  }
  return mended;
}

}  // namespace

absl::StatusOr<Json> ParseBody(std::string_view text) {
  const std::optional<std::string> mended = MendSurrogates(text);
  if (mended) text = *mended;
  ASSIGN_OR_RETURN(Json body, ParseJson(text, "the body"));
  if (!body.is_object()) return absl::InvalidArgumentError("the body must be a JSON object");
  return body;
}

std::string ToText(const Json& json) {
  return json.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

absl::Cord Unclosed(const Json& object) {
  std::string text = ToText(object);
  text.pop_back();
  return absl::Cord(std::move(text));
}

JsonField::JsonField(const Json* value, std::string path, absl::Status* error)
    : value_(value != nullptr && value->is_null() ? nullptr : value),
      path_(std::move(path)),
      error_(error) {}

JsonField JsonField::Member(std::string_view key, const Json* value) const {
  return {value, absl::StrCat(path_, path_.empty() ? "" : ".", Shortened(key)), error_};
}

JsonField JsonField::operator[](std::string_view key) const {
  if (!present() || !value_->is_object()) {
    Expected("an object");
    return Member(key, nullptr);
  }
  const auto member = value_->find(key);
  return Member(key, member == value_->end() ? nullptr : &*member);
}

bool JsonField::is_array() const { return present() && value_->is_array(); }

JsonField JsonField::Required() const {
  if (!present()) Fail("is required");
  return *this;
}

std::optional<bool> JsonField::Bool() const {
  if (present() && value_->is_boolean()) return value_->get<bool>();
  Expected("true or false");
  return std::nullopt;
}

std::optional<std::string> JsonField::String() const {
  if (present() && value_->is_string()) return value_->get<std::string>();
  Expected("a string");
  return std::nullopt;
}

std::optional<float> JsonField::Float() const {
  if (present() && value_->is_number() &&
      std::abs(value_->get<double>()) <= std::numeric_limits<float>::max()) {
    return static_cast<float>(value_->get<double>());
  }
  Expected("a number that fits 32-bit floating point");
  return std::nullopt;
}

std::optional<int64_t> JsonField::Integer(int64_t min, int64_t max) const {
  if (!present()) return std::nullopt;
  const std::optional<int64_t> number = WholeNumber(*value_);
  if (number && *number >= min && *number <= max) return number;
  Expected(absl::StrCat("an integer from ", min, " to ", max));
  return std::nullopt;
}

std::optional<uint64_t> JsonField::Bits64() const {
  if (!present()) return std::nullopt;
  if (value_->is_number_unsigned()) return value_->get<uint64_t>();
  if (const std::optional<int64_t> number = WholeNumber(*value_)) return *number;
  Expected("a 64-bit integer");
  return std::nullopt;
}

std::optional<std::string> JsonField::ObjectText() const {
  if (present() && value_->is_object()) return ToText(*value_);
  Expected("an object");
  return std::nullopt;
}

void JsonField::ForEachItem(absl::FunctionRef<void(const JsonField&)> visit) const {
  if (!present() || !value_->is_array()) return Expected("an array");
  for (size_t i = 0; i < value_->size() && error_->ok(); ++i) {
    visit(JsonField(&(*value_)[i], absl::StrCat(path_, "[", i, "]"), error_).Required());
  }
}

void JsonField::ForEachMember(
    absl::FunctionRef<void(const std::string&, const JsonField&)> visit) const {
  if (!present() || !value_->is_object()) return Expected("an object");
  for (const auto& [key, value] : value_->get_ref<const Json::object_t&>()) {
    if (error_->ok()) visit(key, Member(key, &value));
  }
}

void JsonField::Fail(std::string_view problem) const {
  if (error_->ok()) *error_ = FieldError(path_, problem);
}

void JsonField::Unsupported(std::string_view advice) const {
  if (present()) Fail(absl::StrCat("is not supported; ", advice));
}

void JsonField::Unsupported(std::string_view advice, const Json& neutral) const {
  if (present() && *value_ != neutral) Unsupported(advice);
}

void JsonField::Expected(std::string_view wanted) const {
  if (!present() || !error_->ok()) return;
  Fail(absl::StrCat("is ", Shortened(ToText(*value_)), "; it must be ", wanted));
}

}  // namespace tandem
