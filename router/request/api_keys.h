#pragma once

#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace tandem {

// Who may call. Only digests are kept, so the time of a comparison tells nothing of a key.
class ApiKeys {
 public:
  // A key on each line; blank lines and comments after # are skipped. An empty path lets everyone
  // in.
  static absl::StatusOr<ApiKeys> Load(const std::filesystem::path& file);

  bool required() const { return !tenants_.empty(); }
  // The tenant of an Authorization header, if it has a good key. Without keys that is "".
  std::optional<std::string> TenantOf(std::string_view authorization) const;

 private:
  std::set<std::string> tenants_;
};

}  // namespace tandem
