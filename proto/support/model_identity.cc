#include "proto/support/model_identity.h"

#include <array>
#include <fstream>
#include <nlohmann/json.hpp>
#include <set>

#include "absl/crc/crc32c.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "proto/support/files.h"
#include "proto/support/hub_cache.h"
#include "proto/support/weight_files.h"

namespace tandem {
namespace {

namespace fs = std::filesystem;

constexpr int kSamplesPerFile = 256;
constexpr int kSampleBytes = 32;

// What cannot be read is left for the loader to explain.
std::string SampleFile(const fs::path& path) {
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

std::string HashWeights(const fs::path& folder) {
  const absl::StatusOr<std::set<std::string>> names = ListWeightFiles(folder);
  if (!names.ok()) return "";
  absl::crc32c_t hash{0};
  for (const std::string& name : *names) {
    const fs::path file = folder / name;
    std::error_code error;
    // A Git LFS pointer is no more than this.
    if (fs::file_size(file, error) < 256 || error) return "";
    hash = absl::ExtendCrc32c(hash, SampleFile(file));
  }
  return absl::StrCat(absl::Hex(static_cast<uint32_t>(hash), absl::kZeroPad8));
}

}  // namespace

absl::StatusOr<ModelIdentity> ModelIdentity::Of(const fs::path& folder) {
  ASSIGN_OR_RETURN(const Json config, ReadJsonObject(folder / kConfigFile));
  const Json text = config.value("text_config", Json());
  ModelIdentity identity = {.weights = HashWeights(folder)};
  for (const char* key : {"model_type", "hidden_size", "num_hidden_layers"}) {
    const Json value = text.contains(key) ? text[key] : config.value(key, Json());
    absl::StrAppend(&identity.shape, identity.shape.empty() ? "" : ", ", key, " ", value.dump());
  }
  return identity;
}

}  // namespace tandem
