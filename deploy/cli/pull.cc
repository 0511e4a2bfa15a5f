#include "deploy/cli/pull.h"

#include <fcntl.h>
#include <openssl/evp.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <iostream>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "deploy/cli/hub.h"
#include "deploy/cli/progress_bar.h"
#include "proto/model_files/hub_cache.h"
#include "proto/model_files/weight_hashes.h"
#include "proto/runtime/logging.h"

namespace tandem {
namespace {

namespace fs = std::filesystem;

// A download is given up after this many tries in a row that got no further.
constexpr int kMaxTriesWithoutProgress = 3;
constexpr absl::Duration kRetryDelay = absl::Milliseconds(500);
constexpr size_t kSha1Digits = 40;
constexpr size_t kSha256Digits = 64;

absl::Status CannotWrite(int error, const fs::path& path) {
  absl::Status status = absl::ErrnoToStatus(error, absl::StrCat("cannot write ", path.string()));
  return {status.code(),
          absl::StrCat(status.message(), "; ",
                       error == ENOSPC || error == EDQUOT ? "free some space or " : "",
                       "set HF_HUB_CACHE to another folder")};
}

absl::Status CreateParent(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  return error ? CannotWrite(error.value(), path) : absl::OkStatus();
}

// Returns a descriptor of `path`, which is created if need be.
absl::StatusOr<int> OpenToWrite(const fs::path& path) {
  RETURN_IF_ERROR(CreateParent(path));
  const int descriptor = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  if (descriptor < 0) return CannotWrite(errno, path);
  return descriptor;
}

absl::Status WriteAt(int descriptor, int64_t offset, std::string_view bytes, const fs::path& path) {
  while (!bytes.empty()) {
    const ssize_t count = pwrite(descriptor, bytes.data(), bytes.size(), offset);
    if (count < 0) return CannotWrite(errno, path);
    bytes.remove_prefix(count);
    offset += count;
  }
  return absl::OkStatus();
}

absl::Status Rename(const fs::path& from, const fs::path& to) {
  return rename(from.c_str(), to.c_str()) == 0 ? absl::OkStatus() : CannotWrite(errno, to);
}

// Readers see the old text or the new, never a part.
absl::Status ReplaceFile(const fs::path& path, std::string_view text) {
  const fs::path draft = absl::StrCat(path.string(), ".", getpid());
  ASSIGN_OR_RETURN(const int descriptor, OpenToWrite(draft));
  const absl::Cleanup clean_up = [&] {
    close(descriptor);
    unlink(draft.c_str());
  };
  RETURN_IF_ERROR(WriteAt(descriptor, 0, text, path));
  return Rename(draft, path);
}

// -1 if there is no such file.
int64_t SizeOf(const fs::path& path) {
  std::error_code error;
  const uintmax_t size = fs::file_size(path, error);
  return error ? -1 : static_cast<int64_t>(size);
}

// The file's SHA-256. It is empty for a small file, which the hub lists by another hash.
std::string Sha256Of(const HubFile& file) {
  return IsHash(file.hash, kSha256Digits) ? file.hash : "";
}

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

// Copies files of one commit from the hub to the cache.
class SnapshotWriter {
 public:
  SnapshotWriter(Hub& hub, const HubCache& cache, std::string commit)
      : hub_(hub), cache_(cache), commit_(std::move(commit)) {}

  // The files' names become paths in the snapshot, so they must be safe as such.
  absl::Status Add(const std::vector<HubFile>& files) {
    double needed = 0;
    for (const HubFile& file : files) {
      if (file.size < 0 || !(IsHash(file.hash, kSha1Digits) || IsHash(file.hash, kSha256Digits))) {
        return absl::DataLossError(
            absl::StrCat("the hub gave a malformed hash or size for ", file.name));
      }
      needed += file.size - std::max({int64_t{0}, SizeOf(Link(file)), SizeOf(IncompleteBlob(file)),
                                      SizeOf(cache_.Blob(file.hash))});
    }
    RETURN_IF_ERROR(RequireSpace(needed));
    for (const HubFile& file : files) RETURN_IF_ERROR(AddOne(file));
    return absl::OkStatus();
  }

 private:
  fs::path Link(const HubFile& file) const { return cache_.Snapshot(commit_) / file.name; }
  fs::path IncompleteBlob(const HubFile& file) const {
    return cache_.Blob(file.hash + ".incomplete");
  }

  absl::Status RequireSpace(double bytes) const {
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

  absl::Status AddOne(const HubFile& file) {
    const fs::path link = Link(file);
    if (SizeOf(link) == file.size) return absl::OkStatus();
    ASSIGN_OR_RETURN(const int lock, OpenToWrite(cache_.Lock(file.hash)));
    const absl::Cleanup unlock = [&] { close(lock); };
    if (flock(lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
      PrintNote("Waiting for another process that is downloading " + file.name);
      flock(lock, LOCK_EX);
    }
    if (SizeOf(cache_.Blob(file.hash)) != file.size) {
      RETURN_IF_ERROR(DownloadBlob(file));
    }
    if (SizeOf(link) == file.size) return absl::OkStatus();
    RETURN_IF_ERROR(CreateParent(link));
    std::error_code error;
    fs::remove(link, error);
    fs::create_symlink(cache_.Blob(file.hash).lexically_relative(link.parent_path()), link, error);
    return error ? CannotWrite(error.value(), link) : absl::OkStatus();
  }

  absl::Status DownloadBlob(const HubFile& file) {
    const fs::path partial = IncompleteBlob(file);
    if (SizeOf(partial) > file.size) unlink(partial.c_str());
    const bool resumed = SizeOf(partial) > 0;
    RETURN_IF_ERROR(Complete(file, partial));
    if (HasHashOf(file, partial)) {
      RETURN_IF_ERROR(Rename(partial, cache_.Blob(file.hash)));
      if (file.name.ends_with(".safetensors")) {
        RememberWeightFile(cache_.Blob(file.hash), Sha256Of(file));
      }
      return absl::OkStatus();
    }
    if (unlink(partial.c_str()) != 0) return CannotWrite(errno, partial);
    if (resumed) return DownloadBlob(file);  // The part from an earlier run may be the bad one.
    return absl::DataLossError(absl::StrCat(file.name, " arrived damaged: its hash is not ",
                                            file.hash, "; try again, and check HF_ENDPOINT"));
  }

  absl::Status Complete(const HubFile& file, const fs::path& partial) {
    ASSIGN_OR_RETURN(const int output, OpenToWrite(partial));
    const absl::Cleanup close_output = [&] { close(output); };
    int64_t have = std::max<int64_t>(SizeOf(partial), 0);
    ProgressBar progress(file.name, have, file.size);
    const auto store = [&](int64_t offset, std::string_view bytes) -> absl::Status {
      const int64_t end = offset + std::ssize(bytes);
      if (end > file.size) {
        return absl::DataLossError(
            absl::StrCat("the hub sent more than the ", file.size, " bytes of ", file.name));
      }
      RETURN_IF_ERROR(WriteAt(output, offset, bytes, partial));
      have = std::max(have, end);
      progress.Update(end);
      return absl::OkStatus();
    };
    for (int fruitless = 0; have < file.size;) {
      absl::SleepFor(kRetryDelay * fruitless);
      const int64_t before = have;
      absl::Status status = hub_.Fetch(commit_, file.name, have, store);
      if (!status.ok() && !absl::IsUnavailable(status)) return status;
      fruitless = have > before ? 0 : fruitless + 1;
      if (fruitless == kMaxTriesWithoutProgress) {
        return absl::UnavailableError(
            absl::StrCat(file.name, " broke off after ", have, " of ", file.size, " bytes (",
                         status.ok() ? "the hub sent no more" : status.message(),
                         "); run the command again to resume"));
      }
    }
    return fsync(output) == 0 ? absl::OkStatus() : CannotWrite(errno, partial);
  }

  Hub& hub_;
  const HubCache& cache_;
  const std::string commit_;
};

absl::StatusOr<HubFile> Require(const HubListing& listing, std::string_view name,
                                const ModelReference& model) {
  const auto found = listing.files.find(name);
  if (found != listing.files.end()) return found->second;
  return absl::NotFoundError(absl::StrCat(model.name, " has no ", name, ", which Tandem needs"));
}

// The file of weights, or else their index.
absl::StatusOr<HubFile> FindWeights(const HubListing& listing, const ModelReference& model) {
  for (const std::string_view name : {kSingleWeightsFile, kWeightsIndexFile}) {
    if (listing.files.contains(name)) return Require(listing, name, model);
  }
  std::string_view instead;
  for (const auto& [name, file] : listing.files) {
    if (name.ends_with(".gguf")) instead = ", only GGUF files";
    if (name.ends_with(".bin") || name.ends_with(".pth")) instead = ", only pickle files";
  }
  return absl::NotFoundError(absl::StrCat(model.name, " has no ", kSingleWeightsFile, " or ",
                                          kWeightsIndexFile, instead,
                                          "; choose a model published as safetensors"));
}

}  // namespace

absl::Status DownloadModel(const ModelReference& model, ModelFiles files) {
  ASSIGN_OR_RETURN(const HubCache cache, HubCache::Of(model));
  ASSIGN_OR_RETURN(Hub hub, Hub::Open(model));
  const absl::StatusOr<HubListing> listing = hub.List();
  if (absl::IsUnavailable(listing.status())) {
    return absl::UnavailableError(
        absl::StrCat(listing.status().message(),
                     "; check the network and HF_ENDPOINT, or give a model's folder"));
  }
  RETURN_IF_ERROR(listing.status());

  // Only names of our own choosing, and checked shard names, ever become paths.
  std::vector<HubFile> weights;
  if (files == ModelFiles::kAll) {
    ASSIGN_OR_RETURN(weights.emplace_back(), FindWeights(*listing, model));
  }
  std::vector<HubFile> text;
  const bool tiktoken =
      !listing->files.contains(kTokenizerFile) && listing->files.contains(kTiktokenFile);
  for (const std::string_view name : {kConfigFile, tiktoken ? kTiktokenFile : kTokenizerFile}) {
    ASSIGN_OR_RETURN(text.emplace_back(), Require(*listing, name, model));
  }
  for (const std::string_view name : kOptionalTextFiles) {
    if (const auto file = Require(*listing, name, model); file.ok()) text.push_back(*file);
  }

  SnapshotWriter writer(hub, cache, listing->commit);
  // These go one by one, before the weights. A gated model hides its large files' hashes, and only
  // downloading config.json gives the hub's real refusal.
  for (const HubFile& file : text) RETURN_IF_ERROR(writer.Add({file}));
  ListedFiles listed;
  for (const auto& [name, file] : listing->files) listed[name] = Sha256Of(file);
  RETURN_IF_ERROR(ReplaceFile(cache.Listing(listing->commit), FormatHubListing(listed)));
  for (const std::string_view name : kOptionalTextFiles) {
    if (listed.contains(name)) continue;
    RETURN_IF_ERROR(ReplaceFile(cache.Absent(listing->commit) / name, ""));
  }
  RETURN_IF_ERROR(writer.Add(weights));
  if (!weights.empty() && weights[0].name == kWeightsIndexFile) {
    ASSIGN_OR_RETURN(const std::vector<std::string> names,
                     ReadShardNames(cache.Snapshot(listing->commit) / kWeightsIndexFile));
    std::vector<HubFile> shards;
    for (const std::string& name : names) {
      ASSIGN_OR_RETURN(shards.emplace_back(), Require(*listing, name, model));
    }
    RETURN_IF_ERROR(writer.Add(shards));
  }
  // The revision's reference is written last, so that an update that fails leaves the older
  // snapshot in use.
  if (cache.Commit() == listing->commit || model.revision == listing->commit) {
    return absl::OkStatus();
  }
  if (files == ModelFiles::kText && cache.Find(ModelFiles::kAll).ok()) {
    PrintWarning("the cache has the weights of an older commit of " + model.name +
                 ", which stays in use; pull without --text-only to update it");
    return absl::OkStatus();
  }
  return ReplaceFile(cache.Ref(), listing->commit);
}

absl::Status Pull(ModelReference model, ModelFiles files) {
  while (model.name.ends_with('/')) model.name.pop_back();
  ASSIGN_OR_RETURN(const HubCache cache, HubCache::Of(model));
  if (!HubIsOffline()) {
    RETURN_IF_ERROR(DownloadModel(model, files));
  }
  const absl::StatusOr<fs::path> folder = cache.Find(files);
  if (HubIsOffline() && absl::IsNotFound(folder.status())) {
    return absl::NotFoundError(
        absl::StrCat(folder.status().message(), "; unset HF_HUB_OFFLINE to download ", model.name));
  }
  RETURN_IF_ERROR(folder.status());
  std::cout << folder->string() << '\n';
  return absl::OkStatus();
}

}  // namespace tandem
