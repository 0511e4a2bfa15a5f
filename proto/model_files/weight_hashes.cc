#include "proto/model_files/weight_hashes.h"

#include <fcntl.h>
#include <openssl/evp.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <boost/hash2/xxhash.hpp>
#include <cerrno>
#include <fstream>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "proto/model_files/gguf/file_names.h"
#include "proto/model_files/gguf/header.h"
#include "proto/model_files/hub_cache.h"
#include "proto/runtime/files.h"

namespace tandem {
namespace {

// Small enough to stay in the processor's cache between the read and the two hashes.
constexpr uint64_t kHashChunkBytes = 256 << 10;
// The hashes of a smaller file are not remembered, since it is hashed in a few milliseconds.
constexpr int64_t kSmallestRememberedBytes = 8 << 20;
constexpr uint64_t kLongestHeaderBytes = 100'000'000;  // The format's own limit.
constexpr unsigned kMostHashThreads = 16;

class Sha256Hasher {
 public:
  Sha256Hasher() { CHECK(EVP_DigestInit(context_.get(), EVP_sha256())); }

  void Add(std::string_view bytes) { EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size()); }

  std::string Finish() {
    std::array<unsigned char, 32> digest{};
    EVP_DigestFinal(context_.get(), digest.data(), nullptr);
    return absl::BytesToHexString({reinterpret_cast<char*>(digest.data()), digest.size()});
  }

 private:
  std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> context_{EVP_MD_CTX_new(), EVP_MD_CTX_free};
};

// A tensor's bytes, as offsets from the start of its file.
struct TensorSpan {
  uint64_t begin;
  uint64_t end;
  std::string name;
  boost::hash2::xxhash_64 hash;  // Begun with the type and the shape.
};

absl::Status NotWholeWeights(const std::filesystem::path& path) {
  return absl::DataLossError(absl::StrCat(path.string(), " is not a whole file of weights"));
}

// Returns the tensors in the order of their bytes.
absl::StatusOr<std::vector<TensorSpan>> ReadSpans(const std::filesystem::path& path,
                                                  uint64_t file_bytes) {
  std::ifstream file(path, std::ios::binary);
  uint64_t header_bytes = 0;
  file.read(reinterpret_cast<char*>(&header_bytes), sizeof(header_bytes));
  if (!file || header_bytes > std::min(file_bytes, kLongestHeaderBytes)) {
    return NotWholeWeights(path);
  }
  std::string text(header_bytes, '\0');
  if (!file.read(text.data(), std::ssize(text))) return NotWholeWeights(path);
  ASSIGN_OR_RETURN(const Json header, ParseJson(text, path.string()));
  const uint64_t data_start = sizeof(header_bytes) + header_bytes;
  const auto data_bytes = static_cast<double>(file_bytes - data_start);

  std::vector<TensorSpan> spans;
  try {
    for (const auto& [name, tensor] : header.items()) {
      if (name == "__metadata__") continue;
      const auto [begin, end] = tensor.at("data_offsets").get<std::array<double, 2>>();
      if (!(0 <= begin && begin <= end && end <= data_bytes)) return NotWholeWeights(path);
      TensorSpan& span = spans.emplace_back(data_start + static_cast<uint64_t>(begin),
                                            data_start + static_cast<uint64_t>(end), name);
      const Json shape = tensor.at("shape").get<std::vector<double>>();
      const std::string kind = tensor.at("dtype").dump() + shape.dump();
      span.hash.update(kind.data(), kind.size());
    }
  } catch (const Json::exception&) {
    return NotWholeWeights(path);
  }
  std::ranges::sort(spans, {}, &TensorSpan::begin);
  return spans;
}

// GGUF does not give a tensor's length, so each span runs on over any padding.
absl::StatusOr<std::vector<TensorSpan>> ReadGgufSpans(const std::filesystem::path& path,
                                                      uint64_t file_bytes) {
  ASSIGN_OR_RETURN(const GgufHeader header, GgufHeader::Read(path));
  std::vector<TensorSpan> spans;
  for (const GgufTensor& tensor : header.tensors()) {
    if (tensor.offset >= file_bytes) return NotWholeWeights(path);
    const std::string kind = absl::StrCat(tensor.type, Json(tensor.shape).dump());
    spans.emplace_back(tensor.offset, file_bytes, tensor.name)
        .hash.update(kind.data(), kind.size());
  }
  std::ranges::sort(spans, {}, &TensorSpan::begin);
  for (size_t i = 1; i < spans.size(); ++i) spans[i - 1].end = spans[i].begin;
  return spans;
}

// One pass over the file gives all of its hashes.
absl::StatusOr<WeightFileHashes> ReadAndHash(const std::filesystem::path& path, uint64_t file_bytes,
                                             std::string_view known_sha256,
                                             const std::stop_token& stop) {
  ASSIGN_OR_RETURN(std::vector<TensorSpan> spans, IsGgufFile(path) ? ReadGgufSpans(path, file_bytes)
                                                                   : ReadSpans(path, file_bytes));
  std::ifstream file(path, std::ios::binary);
  Sha256Hasher whole;
  std::string chunk;
  auto unfinished = spans.begin();
  for (uint64_t start = 0; start < file_bytes; start += chunk.size()) {
    if (stop.stop_requested()) return absl::CancelledError();
    chunk.resize(std::min(kHashChunkBytes, file_bytes - start));
    if (!file.read(chunk.data(), std::ssize(chunk))) return NotWholeWeights(path);
    if (known_sha256.empty()) whole.Add(chunk);
    const uint64_t end = start + chunk.size();
    while (unfinished != spans.end() && unfinished->end <= start) ++unfinished;
    for (auto span = unfinished; span != spans.end() && span->begin < end; ++span) {
      const uint64_t from = std::max(span->begin, start);
      const uint64_t to = std::min(span->end, end);
      if (from < to) span->hash.update(&chunk[from - start], to - from);
    }
  }
  WeightFileHashes hashes = {known_sha256.empty() ? whole.Finish() : std::string(known_sha256)};
  for (TensorSpan& span : spans) {
    hashes.tensors[span.name] = absl::StrCat(absl::Hex(span.hash.result(), absl::kZeroPad16));
  }
  return hashes;
}

// A write within the same tick of the file system's clock would leave the stamp as it is, so a file
// is read only once that tick is over.
void AwaitNextTick(const struct stat& status) {
  const bool whole_seconds = status.st_ctim.tv_nsec == 0;
  const absl::Duration tick = whole_seconds ? absl::Seconds(2) : absl::Milliseconds(20);
  const absl::Duration age = absl::Now() - absl::TimeFromTimespec(status.st_ctim);
  absl::SleepFor(std::min(tick, tick - age));
}

std::optional<WeightFileHashes> ReadRememberedHashes(const std::filesystem::path& note) {
  try {
    const auto json = nlohmann::json::parse(ReadTextFile(note).value_or(""));
    return WeightFileHashes{json.at("sha256"), json.at("tensors")};
  } catch (const nlohmann::json::exception&) {
    return std::nullopt;  // The note is new, or the process that wrote it died.
  }
}

// Unless it `waits`, this fails with Unavailable while another process hashes the file.
absl::StatusOr<WeightFileHashes> HashWeightFile(const std::filesystem::path& path, bool waits,
                                                const std::stop_token& stop,
                                                std::string_view known_sha256 = "") {
  struct stat status = {};
  if (stat(path.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) return NotWholeWeights(path);
  if (status.st_size < kSmallestRememberedBytes) {
    return ReadAndHash(path, status.st_size, known_sha256, stop);
  }

  // Where the folder cannot be written, all of this fails, and the file is read at every start.
  const std::string stamp = FileStamp(path);
  const std::filesystem::path note = HubHome() / "tandem" / "hashes" / (Sha256(stamp) + ".json");
  if (std::optional<WeightFileHashes> known = ReadRememberedHashes(note)) return *std::move(known);
  std::error_code ignored;
  std::filesystem::create_directories(note.parent_path(), ignored);
  const int lock = open(note.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  const absl::Cleanup unlock = [&] {
    if (lock >= 0) close(lock);
  };
  if (flock(lock, waits ? LOCK_EX : LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    return absl::UnavailableError("another process is hashing it");
  }
  if (std::optional<WeightFileHashes> known = ReadRememberedHashes(note)) return *std::move(known);

  AwaitNextTick(status);
  ASSIGN_OR_RETURN(WeightFileHashes hashes, ReadAndHash(path, status.st_size, known_sha256, stop));
  if (FileStamp(path) != stamp) {
    return absl::AbortedError(absl::StrCat(path.string(), " changed while it was read"));
  }
  std::ofstream(note) << nlohmann::json{{"sha256", hashes.sha256}, {"tensors", hashes.tensors}};
  return hashes;
}

}  // namespace

absl::StatusOr<std::vector<WeightFileHashes>> HashWeightFiles(
    const std::vector<std::filesystem::path>& files, const std::stop_token& stop) {
  std::vector<absl::StatusOr<WeightFileHashes>> results(files.size());
  std::atomic<size_t> next = 0;
  const auto hash_free_files = [&] {
    for (size_t i = next++; i < files.size(); i = next++) {
      results[i] = HashWeightFile(files[i], /*waits=*/false, stop);
    }
  };
  {
    const size_t threads = std::min<size_t>(
        files.size(), std::min(std::thread::hardware_concurrency(), kMostHashThreads));
    std::vector<std::jthread> helpers;
    while (helpers.size() + 1 < threads) helpers.emplace_back(hash_free_files);
    hash_free_files();
  }
  std::vector<WeightFileHashes> hashes;
  for (size_t i = 0; i < files.size(); ++i) {
    if (absl::IsUnavailable(results[i].status())) {
      results[i] = HashWeightFile(files[i], /*waits=*/true, stop);
    }
    ASSIGN_OR_RETURN(hashes.emplace_back(), std::move(results[i]));
  }
  return hashes;
}

void RememberWeightFile(const std::filesystem::path& file, std::string_view sha256) {
  HashWeightFile(file, /*waits=*/false, {}, sha256).IgnoreError();
}

// A program can set the time of the last write, as `cp -p` does, but not that of the last change.
std::string FileStamp(const std::filesystem::path& file) {
  std::error_code error;
  const std::filesystem::path real = std::filesystem::canonical(file, error);
  struct stat status = {};
  if (error || stat(real.c_str(), &status) != 0) return "";
  return absl::StrCat(real.string(), " ", status.st_ino, " ", status.st_size, " ",
                      status.st_mtim.tv_sec, ".", status.st_mtim.tv_nsec, " ",
                      status.st_ctim.tv_sec, ".", status.st_ctim.tv_nsec);
}

std::string Sha256(std::string_view text) {
  Sha256Hasher hasher;
  hasher.Add(text);
  return hasher.Finish();
}

}  // namespace tandem
