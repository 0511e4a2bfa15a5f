#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "proto/runtime/files.h"

namespace tandem {

// Parses a request's body, which must be an object. Half a surrogate pair, as JavaScript writes a
// string that was cut inside an emoji, is read as U+FFFD.
absl::StatusOr<Json> ParseBody(std::string_view text);

// One line of JSON. Bytes that are not UTF-8 become U+FFFD.
std::string ToText(const Json& json);

// The text of an object that has members, without its closing brace, so that more can follow.
absl::Cord Unclosed(const Json& object);

// A view of one value in a request, which knows its own path. Null counts as absent. A getter gives
// nothing for an absent value; for a wrong one it also records an error, of which the first is
// kept.
class JsonField {
 public:
  JsonField(const Json& root, absl::Status& error) : JsonField(&root, "", &error) {}

  JsonField operator[](std::string_view key) const;

  bool present() const { return value_ != nullptr; }
  bool is_array() const;
  // The value must be present.
  const Json& json() const { return *value_; }
  const std::string& path() const { return path_; }

  // Records an error if the value is absent.
  JsonField Required() const;

  std::optional<bool> Bool() const;
  std::optional<std::string> String() const;
  std::optional<float> Float() const;
  // 1.0 is an integer.
  std::optional<int64_t> Integer(int64_t min, int64_t max) const;
  std::optional<uint32_t> Uint32() const {
    return Integer(0, std::numeric_limits<uint32_t>::max());
  }
  // Any signed or unsigned 64-bit integer, modulo 2^64.
  std::optional<uint64_t> Bits64() const;
  // The text of an object, keys in the client's order.
  std::optional<std::string> ObjectText() const;

  // These stop at the first error.
  void ForEachItem(absl::FunctionRef<void(const JsonField&)> visit) const;
  void ForEachMember(absl::FunctionRef<void(const std::string&, const JsonField&)> visit) const;

  // Records "PATH `problem`".
  void Fail(std::string_view problem) const;
  // Records that the field is not supported, unless it is absent or has the value `neutral`.
  void Unsupported(std::string_view advice) const;
  void Unsupported(std::string_view advice, const Json& neutral) const;
  // Records "PATH is VALUE; it must be `wanted`", unless the value is absent.
  void Expected(std::string_view wanted) const;

 private:
  JsonField(const Json* value, std::string path, absl::Status* error);

  JsonField Member(std::string_view key, const Json* value) const;

  const Json* value_;
  std::string path_;
  absl::Status* error_;
};

}  // namespace tandem
