#pragma once

// Writing files in the hub's cache, which other processes and hosts may share.

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace tandem {

// The error for `errno` value `error`, with the way out.
absl::Status CannotWrite(int error, const std::filesystem::path& path);

absl::Status CreateParent(const std::filesystem::path& path);

// Returns a descriptor of `path`, which is created if need be.
absl::StatusOr<int> OpenToWrite(const std::filesystem::path& path);

// `path` is only for errors.
absl::Status WriteAt(int descriptor, int64_t offset, std::string_view bytes,
                     const std::filesystem::path& path);

absl::Status Rename(const std::filesystem::path& from, const std::filesystem::path& to);

// Readers see the old file or the new, never a part and never none.
absl::Status ReplaceFile(const std::filesystem::path& path, std::string_view text);
absl::Status ReplaceWithLink(const std::filesystem::path& path,
                             const std::filesystem::path& target);

// -1 if there is no such file.
int64_t FileSize(const std::filesystem::path& path);

// A part for a file's name that no other running thread has, on any host: HOST-THREAD.
std::string WriterTag();

// Whether `tag` is from this host, and its thread has ended.
bool WriterHasEnded(std::string_view tag);

}  // namespace tandem
