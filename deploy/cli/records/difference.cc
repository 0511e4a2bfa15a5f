#include "deploy/cli/records/difference.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "deploy/cli/records/record.h"

namespace tandem {
namespace {

using Difference = std::optional<std::string>;

constexpr size_t kExcerptBytes = 60;

// A later release may add fields to a reply, and an old record is right without them. These it must
// have wherever the reply does.
constexpr auto kFieldsOfVersion1 = std::to_array<std::string_view>(
    {"arguments", "bytes",      "content",      "finish_reason", "function",  "id",
     "index",     "logprob",    "logprobs",     "message",       "name",      "reasoning_content",
     "role",      "text",       "text_offset",  "token",         "token_ids", "token_logprobs",
     "tokens",    "tool_calls", "top_logprobs", "type"});

std::string Excerpt(const Json& value) {
  std::string text = OneLine(value);
  if (text.size() <= kExcerptBytes) return text;
  size_t end = kExcerptBytes;
  while ((text[end] & 0xC0) == 0x80) --end;  // To the start of a character.
  return text.substr(0, end) + "...";
}

std::string Mismatch(std::string_view place, const Json& recorded, const Json& served) {
  return absl::StrCat(place, " is ", Excerpt(recorded), "; the server gives ", Excerpt(served));
}

std::string TextMismatch(std::string_view path, std::string_view recorded,
                         std::string_view served) {
  size_t at = std::ranges::mismatch(recorded, served).in1 - recorded.begin();
  while (at < recorded.size() && (recorded[at] & 0xC0) == 0x80) --at;
  return Mismatch(absl::StrCat(path, " from byte ", at), recorded.substr(at), served.substr(at));
}

Difference Compare(const std::string& path, const Json& recorded, const Json& served);

Difference CompareArrays(const std::string& path, const Json& recorded, const Json& served) {
  for (size_t i = 0; i < std::min(recorded.size(), served.size()); ++i) {
    if (auto found = Compare(absl::StrCat(path, "[", i, "]"), recorded[i], served[i])) return found;
  }
  if (recorded.size() == served.size()) return std::nullopt;
  return absl::StrCat(path, " has ", recorded.size(), " items; the server gives ", served.size());
}

Difference CompareObjects(const std::string& path, const Json& recorded, const Json& served) {
  // The tokens come first, since all else follows from them.
  std::vector<std::string> names = {"token_ids"};
  for (const auto& [name, value] : recorded.items()) names.push_back(name);
  // The keys of top_logprobs are tokens, and not fields.
  const bool all_count =
      path.find("top_logprobs") != std::string::npos && !served.contains("logprob");
  for (const auto& [name, value] : served.items()) {
    if (all_count || std::ranges::count(kFieldsOfVersion1, name) > 0) names.push_back(name);
  }
  for (const std::string& name : names) {
    const std::string quoted = OneLine(name);
    const std::string inner = absl::StrCat(path, ".", quoted.substr(1, quoted.size() - 2));
    if (auto found = Compare(inner, MemberOf(recorded, name), MemberOf(served, name))) return found;
  }
  return std::nullopt;
}

Difference Compare(const std::string& path, const Json& recorded, const Json& served) {
  if (recorded == served) return std::nullopt;
  if (recorded.is_array() && served.is_array()) return CompareArrays(path, recorded, served);
  if (recorded.is_object() && served.is_object()) return CompareObjects(path, recorded, served);
  if (recorded.is_string() && served.is_string()) {
    return TextMismatch(path, recorded.get_ref<const std::string&>(),
                        served.get_ref<const std::string&>());
  }
  return Mismatch(path, recorded, served);
}

}  // namespace

// The reply's id, time and model name, and how much was cached or drafted, are no part of an
// answer.
std::optional<std::string> FindDifference(const Json& record, const Json& reply) {
  const Json& recorded = ReplyOf(record);
  for (const char* name : {"choices", "seed", "system_fingerprint"}) {
    if (auto found = Compare(name, MemberOf(recorded, name), MemberOf(reply, name))) return found;
  }
  for (const std::string name : {"prompt_tokens", "completion_tokens", "total_tokens"}) {
    const auto count = [&](const Json& body) { return MemberOf(MemberOf(body, "usage"), name); };
    if (auto found = Compare("usage." + name, count(recorded), count(reply))) return found;
  }
  return Compare("seed", MemberOf(record, "seed"), MemberOf(reply, "seed"));
}

std::string CompareFingerprints(const std::string& recorded, const std::string& served) {
  const std::vector<std::string> theirs = absl::StrSplit(recorded, '-');
  const std::vector<std::string> ours = absl::StrSplit(served, '-');
  std::vector<std::string> parts;
  for (size_t i = 0; i < std::min(theirs.size(), ours.size()); ++i) {
    if (theirs[i] != ours[i])
      parts.push_back(absl::StrCat(OneLine(ours[i]), ", not ", OneLine(theirs[i])));
  }
  if (parts.empty()) return absl::StrCat(OneLine(served), ", not ", OneLine(recorded));
  return absl::StrJoin(parts, "; ");
}

}  // namespace tandem
