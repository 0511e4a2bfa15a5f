#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace tandem {

// JSON whose objects keep their key order. Key look-up is linear: use nlohmann::json for big maps.
using Json = nlohmann::ordered_json;

// Reads a whole text file, less any byte-order mark. Errors name the path; a missing file is
// NotFound, and a Git LFS pointer is reported as such. See also ReadFileInGguf.
absl::StatusOr<std::string> ReadTextFile(const std::filesystem::path& path);

inline constexpr size_t kMaxJsonDepth = 128;  // Copying and printing a value recurse.

// Parses `text`, refusing deeper nesting than `max_depth`. Errors begin with `what`.
absl::StatusOr<Json> ParseJson(std::string_view text, std::string_view what,
                               size_t max_depth = kMaxJsonDepth);

// Reads a file that must hold one JSON object.
absl::StatusOr<Json> ReadJsonObject(const std::filesystem::path& path);

// As ReadJsonObject, but a missing file is an empty object.
absl::StatusOr<Json> ReadOptionalJsonObject(const std::filesystem::path& path);

// Fails, saying how to get the real file, if `head` is the start of a Git LFS pointer.
absl::Status RefuseLfsPointer(std::string_view head, const std::filesystem::path& path);

}  // namespace tandem
