#include "router/request/api_keys.h"

#include <openssl/sha.h>

#include <algorithm>
#include <set>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "proto/runtime/file_watch.h"
#include "proto/runtime/files.h"
#include "proto/runtime/mutex.h"

namespace tandem {
namespace {

constexpr std::string_view kBearerScheme = "Bearer ";

std::string Digest(std::string_view key) {
  std::string digest(SHA256_DIGEST_LENGTH, '\0');
  SHA256(reinterpret_cast<const unsigned char*>(key.data()), key.size(),
         reinterpret_cast<unsigned char*>(digest.data()));
  return digest;
}

// A comment starts with a # that begins a word, as in a shell.
std::string_view WithoutComment(std::string_view line) {
  for (size_t at = line.find('#'); at != line.npos; at = line.find('#', at + 1)) {
    if (at == 0 || absl::ascii_isspace(line[at - 1])) return line.substr(0, at);
  }
  return line;
}

// Why `key` is probably not what its owner will send.
std::optional<std::string_view> FindFault(std::string_view key) {
  if (std::ranges::any_of(key, absl::ascii_isspace)) {
    return "there is more than one word; write the key alone, and any name after a #";
  }
  if (!std::ranges::all_of(key, absl::ascii_isgraph)) {
    return "the key has a character that is not printable ASCII, perhaps an invisible one";
  }
  if (key.find_first_of("\"'") == 0 && key.back() == key.front()) {
    return "the key is in quotes; write it without them";
  }
  return std::nullopt;
}

absl::StatusOr<std::set<std::string>> ReadKeyDigests(const std::filesystem::path& file,
                                                     const std::string& flag) {
  std::set<std::string> digests;
  ASSIGN_OR_RETURN(const std::string text, ReadTextFile(file), _.SetPrepend() << flag << ": ");
  const auto invalid = [&](const auto&... problem) {
    return absl::InvalidArgumentError(absl::StrCat(flag, ": ", file.string(), problem...));
  };
  if (absl::StrContains(text, '\0')) {
    return invalid(" has zero bytes, as text in UTF-16 does; save it as UTF-8");
  }
  const std::string lines = absl::StrReplaceAll(text, {{"\r\n", "\n"}, {"\r", "\n"}});
  int number = 0;
  for (const std::string_view line : absl::StrSplit(lines, '\n')) {
    ++number;
    const std::string_view key = absl::StripAsciiWhitespace(WithoutComment(line));
    if (key.empty()) continue;
    // The key itself must not reach a log.
    if (const auto fault = FindFault(key)) return invalid(", line ", number, ": ", *fault);
    digests.insert(Digest(key));
  }
  if (!digests.empty()) return digests;
  return invalid(" has no key");
}

}  // namespace

struct ApiKeys::Tenants {
  Mutex mutex;
  std::set<std::string> digests ABSL_GUARDED_BY(mutex);
  std::unique_ptr<FileWatch> watch;  // Its thread uses the rest.
};

absl::StatusOr<ApiKeys> ApiKeys::Load(const std::filesystem::path& file, const std::string& flag) {
  ApiKeys keys;
  if (file.empty()) return keys;
  keys.tenants_ = std::make_shared<Tenants>();
  const auto load = [tenants = keys.tenants_.get(), file, flag]() -> absl::Status {
    ASSIGN_OR_RETURN(std::set<std::string> digests, ReadKeyDigests(file, flag));
    const MutexLock lock(tenants->mutex);
    tenants->digests.swap(digests);
    return absl::OkStatus();
  };
  ASSIGN_OR_RETURN(keys.tenants_->watch, FileWatch::Start({file.string()}, load));
  return keys;
}

std::optional<std::string> ApiKeys::TenantOf(std::string_view authorization) const {
  if (!required()) return "";
  if (!absl::StartsWithIgnoreCase(authorization, kBearerScheme)) return std::nullopt;
  std::string tenant =
      Digest(absl::StripAsciiWhitespace(authorization.substr(kBearerScheme.size())));
  const MutexLock lock(tenants_->mutex);
  return tenants_->digests.contains(tenant) ? std::optional(std::move(tenant)) : std::nullopt;
}

}  // namespace tandem
