#include "proto/runtime/file_watch.h"

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <utility>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_join.h"
#include "proto/runtime/files.h"

namespace tandem {
namespace {

constexpr std::chrono::milliseconds kFilePollInterval(500);

// Returns false, at once, if the thread is asked to stop.
bool AwaitNextPoll(const std::stop_token& stop) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any().wait_for(lock, stop, kFilePollInterval, [] { return false; });
  return !stop.stop_requested();
}

}  // namespace

absl::StatusOr<std::unique_ptr<FileWatch>> FileWatch::Start(std::vector<std::string> paths,
                                                            Load load) {
  std::unique_ptr<FileWatch> watch(new FileWatch(std::move(paths), std::move(load)));
  RETURN_IF_ERROR(watch->load_());
  watch->thread_ = std::jthread([&self = *watch](const std::stop_token& stop) {
    while (AwaitNextPoll(stop)) self.Poll();
  });
  return watch;
}

// The files are read before the first load, so that no change after that load is missed.
FileWatch::FileWatch(std::vector<std::string> paths, Load load)
    : paths_(std::move(paths)), load_(std::move(load)), seen_(Read()) {}

FileWatch::Contents FileWatch::Read() const {
  Contents contents;
  for (const std::string& path : paths_) {
    absl::StatusOr<std::string> text = ReadTextFile(path);
    contents.push_back(text.ok() ? std::optional(*std::move(text)) : std::nullopt);
  }
  return contents;
}

void FileWatch::Poll() {
  // A change is loaded only once two polls agree on it: a file may be half written, or a new
  // certificate may still be waiting for its key.
  if (Contents contents = Read(); contents != seen_) {
    seen_ = std::move(contents);
    in_force_ = false;
    refusal_ = absl::OkStatus();
    return;
  }
  if (in_force_) return;
  // Refused files are tried at every poll, since a certificate can become valid by waiting.
  const absl::Status status = load_();
  in_force_ = status.ok();
  if (in_force_) {
    LOG(INFO) << "reloaded " << absl::StrJoin(paths_, ", ");
  } else if (status != refusal_) {
    LOG(ERROR) << "not reloaded, so the old contents stay in force: " << status.message();
  }
  refusal_ = status;
}

}  // namespace tandem
