#pragma once

#include <filesystem>
#include <map>
#include <stop_token>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace tandem {

// The hashes of one safetensors or GGUF file, in hexadecimal digits.
struct WeightFileHashes {
  std::string sha256;  // Of the whole file, as the hub lists it.
  // From a tensor's name to the hash of its type, shape and values.
  std::map<std::string, std::string> tensors;
};

// Reads every byte of the files, several at a time, and gives their hashes in the same order.
//
// The hashes of a large file are remembered under $HF_HOME/tandem/hashes, for as long as its
// FileStamp stays the same. Processes that share that folder also share the work. It fails soon
// after a `stop`.
absl::StatusOr<std::vector<WeightFileHashes>> HashWeightFiles(
    const std::vector<std::filesystem::path>& files, const std::stop_token& stop = {});

// Remembers the hashes of a file that was just downloaded, so that no start has to read it twice.
// `sha256` has been checked, or is empty.
void RememberWeightFile(const std::filesystem::path& file, std::string_view sha256);

// A text that changes whenever the file is written or replaced. Empty if there is no such file.
std::string FileStamp(const std::filesystem::path& file);

// SHA-256, in hexadecimal digits.
std::string Sha256(std::string_view text);

}  // namespace tandem
