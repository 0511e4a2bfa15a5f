#include "engine/ranks/model_checks.h"

#include <algorithm>
#include <array>
#include <fstream>
#include <set>

#include "absl/crc/crc32c.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "engine/checkpoint/config.h"

namespace tandem {
namespace {

constexpr int kSamplesPerFile = 256;
constexpr int kSampleBytes = 32;

// What cannot be read is left for the loader to explain.
std::string SampleFile(const std::filesystem::path& path) {
  std::ifstream file;
  file.rdbuf()->pubsetbuf(nullptr, 0);
  file.open(path, std::ios::binary | std::ios::ate);
  const int64_t size = file.tellg();
  std::string samples = absl::StrCat(size);
  for (int sample = 0; sample < kSamplesPerFile && size > kSampleBytes; ++sample) {
    std::array<char, kSampleBytes> bytes{};
    file.seekg((size - kSampleBytes) * sample / (kSamplesPerFile - 1));
    file.read(bytes.data(), bytes.size());
    samples.append(bytes.data(), bytes.size());
  }
  return samples;
}

}  // namespace

absl::StatusOr<std::string> SampleModel(const std::filesystem::path& folder) {
  ASSIGN_OR_RETURN(const Config config, Config::Read(folder / "config.json"));
  std::set<std::filesystem::path> files;
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator(folder, error)) {
    if (entry.path().extension() == ".safetensors") files.insert(entry.path());
  }
  absl::crc32c_t hash = absl::ComputeCrc32c(config.Dump());
  for (const std::filesystem::path& file : files) hash = absl::ExtendCrc32c(hash, SampleFile(file));
  return absl::StrCat(absl::Hex(static_cast<uint32_t>(hash), absl::kZeroPad8));
}

}  // namespace tandem
