#include "deploy/cli/records/record_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <fstream>
#include <nlohmann/json.hpp>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "deploy/cli/records/record.h"
#include "proto/model_files/hub_cache.h"

namespace tandem {
namespace {

constexpr absl::Duration kSyncInterval = absl::Seconds(1);

// Whether this last line is what an interrupted Append leaves. After a loss of power the file may
// also end in zeros.
bool IsHalfWritten(std::string_view line, bool follows_a_record) {
  const std::string_view start = line.substr(0, std::min(line.find('\0'), kRecordStart.size()));
  return kRecordStart.starts_with(start) && (follows_a_record || !start.empty()) &&
         !Json::accept(line);
}

}  // namespace

absl::StatusOr<std::unique_ptr<RecordFile>> RecordFile::Open(
    const std::string& path, absl::FunctionRef<absl::Status(const Json&)> visit) {
  if (path == "-")
    return std::unique_ptr<RecordFile>(new RecordFile("standard output", dup(STDOUT_FILENO)));
  const std::string expanded = ExpandHome(path);
  const int descriptor = open(expanded.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
  if (descriptor < 0) return absl::ErrnoToStatus(errno, absl::StrCat("cannot write ", path));
  std::unique_ptr<RecordFile> file(new RecordFile(expanded, descriptor));
  std::error_code ignored;
  file->is_regular_ = std::filesystem::is_regular_file(expanded, ignored);
  if (!file->is_regular_) return file;
  if (flock(descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    return absl::FailedPreconditionError(absl::StrCat("another `tandem batch` is writing ", path));
  }
  RETURN_IF_ERROR(file->ReadBack(visit));
  return file;
}

RecordFile::~RecordFile() { close(descriptor_); }

absl::Status RecordFile::ReadBack(absl::FunctionRef<absl::Status(const Json&)> visit) {
  std::ifstream file(path_, std::ios::binary);
  off_t whole_bytes = 0;
  size_t number = 0;
  for (std::string line; std::getline(file, line); whole_bytes += std::ssize(line) + 1) {
    const bool lacks_line_end = file.eof();
    if (lacks_line_end && IsHalfWritten(line, /*follows_a_record=*/number > 0)) {
      return ftruncate(descriptor_, whole_bytes) == 0 ? absl::OkStatus() : WriteError();
    }
    ++number;
    if (!absl::StripAsciiWhitespace(line).empty()) {
      ASSIGN_OR_RETURN(const Json record,
                       ParseRecord(line, absl::StrCat("line ", number, " of ", path_)),
                       _.SetAppend() << "; give another --output");
      RETURN_IF_ERROR(visit(record));
    }
    if (lacks_line_end) return Write("\n");
  }
  return file.eof() ? absl::OkStatus() : absl::ErrnoToStatus(errno, "cannot read " + path_);
}

absl::Status RecordFile::Append(const Json& record) {
  RETURN_IF_ERROR(Write(OneLine(record) + "\n"));
  return absl::Now() - synced_ < kSyncInterval ? absl::OkStatus() : Sync();
}

absl::Status RecordFile::Sync() {
  if (is_regular_ && fdatasync(descriptor_) != 0) return WriteError();
  synced_ = absl::Now();
  return absl::OkStatus();
}

absl::Status RecordFile::Write(std::string_view text) {
  while (!text.empty()) {
    const ssize_t written = write(descriptor_, text.data(), text.size());
    if (written < 0) return WriteError();
    text.remove_prefix(written);
  }
  return absl::OkStatus();
}

absl::Status RecordFile::WriteError() const {
  return absl::ErrnoToStatus(errno, "cannot write " + path_);
}

}  // namespace tandem
