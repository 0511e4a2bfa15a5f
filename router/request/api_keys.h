#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace tandem {

// Who may call. Only digests are kept, so the time of a comparison tells nothing of a key.
class ApiKeys {
 public:
  // A key on each line; blank lines and comments after # are skipped. An empty path lets everyone
  // in. When the file changes, this object and its copies take its new keys. Errors name `flag`.
  static absl::StatusOr<ApiKeys> Load(const std::filesystem::path& file,
                                      const std::string& flag = "--api-keys-file");

  bool required() const { return tenants_ != nullptr; }
  // The tenant of an Authorization header, if it has a good key. Without keys that is "".
  std::optional<std::string> TenantOf(std::string_view authorization) const;

 private:
  struct Tenants;

  std::shared_ptr<Tenants> tenants_;
};

}  // namespace tandem
