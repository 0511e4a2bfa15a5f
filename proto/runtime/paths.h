#pragma once

#include <filesystem>
#include <optional>

namespace tandem {

// The way from `root` to `path`, if `path` is `root` or lies below it. It follows no links, so both
// must be canonical. An empty path lies nowhere.
inline std::optional<std::filesystem::path> PathWithin(const std::filesystem::path& root,
                                                       const std::filesystem::path& path) {
  std::filesystem::path relative = path.lexically_relative(root);
  if (relative.empty() || *relative.begin() == "..") return std::nullopt;
  return relative;
}

}  // namespace tandem
