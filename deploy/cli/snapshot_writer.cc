#include "deploy/cli/snapshot_writer.h"

#include <openssl/evp.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "deploy/cli/cache_files.h"
#include "deploy/cli/partial_files.h"
#include "proto/model_files/weight_hashes.h"
#include "proto/runtime/logging.h"

namespace tandem {
namespace {

namespace fs = std::filesystem;

constexpr size_t kFilesAtOnce = 8;  // As many as huggingface_hub fetches.
constexpr size_t kSha1Digits = 40;
constexpr size_t kSha256Digits = 64;

bool HasHashOf(const HubFile& file, const fs::path& path) {
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> context(EVP_MD_CTX_new(),
                                                                   EVP_MD_CTX_free);
  const bool git = file.hash.size() == kSha1Digits;
  CHECK(EVP_DigestInit(context.get(), git ? EVP_sha1() : EVP_sha256()));
  if (git) {
    const std::string header = absl::StrCat("blob ", file.size);
    EVP_DigestUpdate(context.get(), header.c_str(), header.size() + 1);
  }
  std::ifstream input(path, std::ios::binary);
  std::vector<char> buffer(size_t{1} << 20);
  while (input.read(buffer.data(), std::ssize(buffer)).gcount() > 0) {
    EVP_DigestUpdate(context.get(), buffer.data(), input.gcount());
  }
  unsigned char digest[EVP_MAX_MD_SIZE];
  unsigned length = 0;
  EVP_DigestFinal(context.get(), digest, &length);
  return absl::BytesToHexString({reinterpret_cast<char*>(digest), length}) == file.hash;
}

}  // namespace

std::string Sha256Of(const HubFile& file) {
  return IsHash(file.hash, kSha256Digits) ? file.hash : "";
}

absl::Status SnapshotWriter::Add(std::vector<HubFile> files) const {
  for (const HubFile& file : files) {
    if (file.size < 0 || !(IsHash(file.hash, kSha1Digits) || IsHash(file.hash, kSha256Digits))) {
      return absl::DataLossError(
          absl::StrCat("the hub gave a malformed hash or size for ", file.name));
    }
  }
  std::erase_if(files, [&](const HubFile& file) { return FileSize(Link(file)) == file.size; });
  std::map<std::string, int64_t> sizes;
  double needed = 0;
  for (const HubFile& file : files) {
    if (HasBlob(file)) continue;
    sizes[file.name] = file.size;
    needed += file.size - PartialBytes(cache_.Blob(file.hash));
  }
  RETURN_IF_ERROR(RequireSpace(needed));

  ProgressBar progress(sizes);
  std::atomic<size_t> next = 0;
  std::atomic<bool> stopped = false;
  absl::Status first_failure;  // Written by the one thread that sets `stopped`.
  const auto fetch_files = [&] {
    Hub hub = hub_.NewConnection();
    for (size_t i = next++; i < files.size() && !stopped; i = next++) {
      const absl::Status status = AddOne({files[i], hub, progress, stopped});
      if (!status.ok() && !stopped.exchange(true)) first_failure = status;
    }
  };
  std::vector<std::thread> threads;
  while (threads.size() < std::min(files.size(), kFilesAtOnce)) threads.emplace_back(fetch_files);
  for (std::thread& thread : threads) thread.join();
  return first_failure;
}

fs::path SnapshotWriter::Link(const HubFile& file) const {
  return cache_.Snapshot(commit_) / file.name;
}

bool SnapshotWriter::HasBlob(const HubFile& file) const {
  return FileSize(cache_.Blob(file.hash)) == file.size;
}

absl::Status SnapshotWriter::RequireSpace(double bytes) const {
  const fs::path blobs = cache_.Blob("");
  RETURN_IF_ERROR(CreateParent(blobs));
  std::error_code error;
  const fs::space_info space = fs::space(blobs, error);
  // Some network file systems report no capacity at all.
  if (error || space.capacity == 0 || bytes <= space.available) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrCat("the download needs ", FormatBytes(bytes), " but ", blobs.string(), " has ",
                   FormatBytes(space.available),
                   " free; free some space or set HF_HUB_CACHE to another folder"));
}

absl::Status SnapshotWriter::AddOne(const FileTransfer& transfer) const {
  const HubFile& file = transfer.file;
  const fs::path blob = cache_.Blob(file.hash);
  ASSIGN_OR_RETURN(const int lock, OpenToWrite(cache_.Lock(file.hash)));
  const absl::Cleanup unlock = [&] { close(lock); };
  if (flock(lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    PrintNote("Waiting for another process that is downloading " + file.name);
    flock(lock, LOCK_EX);
  }
  if (!HasBlob(file)) {
    absl::Status status = DownloadBlob(transfer, ClaimPartialFile(blob));
    // Another host may have finished first, and removed our partial file.
    if (!HasBlob(file)) return status;
    RemovePartialFiles(blob);
  }
  transfer.progress.Update(file.name, file.size);
  return FileSize(Link(file)) == file.size ? absl::OkStatus() : ReplaceWithLink(Link(file), blob);
}

absl::Status SnapshotWriter::DownloadBlob(const FileTransfer& transfer,
                                          const fs::path& partial) const {
  const HubFile& file = transfer.file;
  if (FileSize(partial) > file.size) unlink(partial.c_str());
  const bool resumed = FileSize(partial) > 0;
  RETURN_IF_ERROR(Complete(transfer, partial));
  const bool intact = HasHashOf(file, partial);
  if (HasBlob(file)) return absl::OkStatus();  // It is not replaced, since it may be in use.
  if (intact) {
    RETURN_IF_ERROR(Rename(partial, cache_.Blob(file.hash)));
    if (file.name.ends_with(".safetensors") || file.name.ends_with(".gguf")) {
      RememberWeightFile(cache_.Blob(file.hash), Sha256Of(file));
    }
    return absl::OkStatus();
  }
  if (unlink(partial.c_str()) != 0) return CannotWrite(errno, partial);
  // The part from an earlier run may be the bad one.
  if (resumed) return DownloadBlob(transfer, partial);
  return absl::DataLossError(absl::StrCat(file.name, " arrived damaged: its hash is not ",
                                          file.hash, "; try again, and check HF_ENDPOINT"));
}

absl::Status SnapshotWriter::Complete(const FileTransfer& transfer, const fs::path& partial) const {
  const HubFile& file = transfer.file;
  ASSIGN_OR_RETURN(const int output, OpenToWrite(partial));
  const absl::Cleanup close_output = [&] { close(output); };
  const int64_t have = std::max<int64_t>(FileSize(partial), 0);
  transfer.progress.Start(file.name, have);
  const auto store = [&](int64_t offset, std::string_view bytes) -> absl::Status {
    if (transfer.stopped) return absl::CancelledError();
    RETURN_IF_ERROR(WriteAt(output, offset, bytes, partial));
    transfer.progress.Update(file.name, offset + std::ssize(bytes));
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(transfer.hub.Fetch(commit_, file, have, file.size, store));
  return fsync(output) == 0 ? absl::OkStatus() : CannotWrite(errno, partial);
}

}  // namespace tandem
