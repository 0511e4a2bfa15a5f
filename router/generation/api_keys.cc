#include "router/generation/api_keys.h"

#include <openssl/sha.h>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "proto/support/files.h"

namespace tandem {
namespace {

constexpr std::string_view kScheme = "Bearer ";

std::string Digest(std::string_view key) {
  std::string digest(SHA256_DIGEST_LENGTH, '\0');
  SHA256(reinterpret_cast<const unsigned char*>(key.data()), key.size(),
         reinterpret_cast<unsigned char*>(digest.data()));
  return digest;
}

}  // namespace

absl::StatusOr<ApiKeys> ApiKeys::Load(const std::filesystem::path& file) {
  ApiKeys keys;
  if (file.empty()) return keys;
  ASSIGN_OR_RETURN(const std::string text, ReadTextFile(file),
                   _.SetPrepend() << "--api-keys-file: ");
  for (const std::string_view line : absl::StrSplit(text, absl::ByAnyChar("\r\n"))) {
    const std::string_view key = absl::StripAsciiWhitespace(line);
    if (!key.empty() && !key.starts_with('#')) keys.tenants_.insert(Digest(key));
  }
  if (keys.required()) return keys;
  return absl::InvalidArgumentError("--api-keys-file: " + file.string() + " has no key");
}

std::optional<std::string> ApiKeys::TenantOf(std::string_view authorization) const {
  if (!required()) return "";
  if (!absl::StartsWithIgnoreCase(authorization, kScheme)) return std::nullopt;
  std::string tenant = Digest(absl::StripAsciiWhitespace(authorization.substr(kScheme.size())));
  return tenants_.contains(tenant) ? std::optional(std::move(tenant)) : std::nullopt;
}

}  // namespace tandem
