#include "router/api/dialect/field_errors.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/cord.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace tandem {
namespace {

constexpr std::string_view kParamPayload = "tandem/http-param";

// The dotted name, such as "mirostat.tau", with which `text` begins; perhaps empty.
std::string_view LeadingName(std::string_view text) {
  const auto end = std::find_if_not(text.begin(), text.end(), [](char c) {
    return absl::ascii_isalnum(c) || c == '_' || c == '.';
  });
  return absl::StripSuffix(text.substr(0, end - text.begin()), ".");
}

// A field's name without that of the message which holds it.
std::string_view WithoutGroup(std::string_view name) {
  for (const std::string_view group : {"sampling.", "stopping.", "constraint.", "chat."}) {
    if (absl::ConsumePrefix(&name, group)) break;
  }
  return name;
}

// The longest key of `names` that has an index and with which `text` begins. Its first `name_size`
// bytes are the name before the index.
FieldNames::const_iterator FindIndexedPath(std::string_view text, size_t name_size,
                                           const FieldNames& names) {
  constexpr size_t kMaxKeyBytes = 64;
  if (!text.substr(name_size).starts_with('[')) return names.end();
  for (size_t size = std::min(text.size(), kMaxKeyBytes); size > name_size; --size) {
    const auto found = names.find(text.substr(0, size));
    if (found != names.end()) return found;
  }
  return names.end();
}

}  // namespace

absl::Status FieldError(std::string_view field, std::string_view problem) {
  absl::Status error = absl::InvalidArgumentError(absl::StrCat(field, " ", problem));
  error.SetPayload(kParamPayload, absl::Cord(field));
  return error;
}

absl::Status RenameFields(const absl::Status& error, const FieldNames& names) {
  std::string message;
  std::string_view param;
  for (std::string_view rest = error.message(); !rest.empty();) {
    std::string_view word = rest.substr(0, std::max<size_t>(LeadingName(rest).size(), 1));
    // Past the start, a plain word such as "text" or "grammar" is prose.
    const bool may_be_field = message.empty() || word.find_first_of("_.") != word.npos;
    auto name = FindIndexedPath(rest, word.size(), names);
    if (name != names.end()) {
      word = name->first;
    } else if (may_be_field) {
      name = names.find(WithoutGroup(word));
    }
    if (name != names.end() && param.empty()) param = name->second;
    message += name != names.end() ? name->second : word;
    rest.remove_prefix(word.size());
  }
  absl::Status renamed(error.code(), message);
  if (!param.empty()) renamed.SetPayload(kParamPayload, absl::Cord(param));
  return renamed;
}

std::optional<std::string> FieldOf(const absl::Status& error) {
  const std::optional<absl::Cord> field = error.GetPayload(kParamPayload);
  return field ? std::optional(std::string(*field)) : std::nullopt;
}

bool IsContextOverflow(const absl::Status& error) {
  return absl::IsInvalidArgument(error) && absl::StrContains(error.message(), "; the context is ");
}

std::string MessageForClient(const absl::Status& error) {
  return absl::StrCat(IsContextOverflow(error) ? "prompt is too long: " : "", error.message());
}

}  // namespace tandem
