#pragma once

#include <memory>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "proto/runtime/files.h"

namespace tandem {

// The output of a batch. Records are only ever appended, so a kill leaves at worst one of them half
// written at the end.
class RecordFile {
 public:
  // Creates the file, or shows `visit` each record that it has and removes a half-written one. It
  // fails, and changes nothing, if the file holds anything else, if `visit` fails, or if another
  // process has it open. A pipe or a device is only written; "-" is standard output.
  static absl::StatusOr<std::unique_ptr<RecordFile>> Open(
      const std::string& path, absl::FunctionRef<absl::Status(const Json&)> visit);
  RecordFile(const RecordFile&) = delete;
  RecordFile& operator=(const RecordFile&) = delete;
  ~RecordFile();

  absl::Status Append(const Json& record);
  // Waits until all is on the disk. Append does so about once a second.
  absl::Status Sync();

 private:
  RecordFile(std::string path, int descriptor) : path_(std::move(path)), descriptor_(descriptor) {}
  absl::Status ReadBack(absl::FunctionRef<absl::Status(const Json&)> visit);
  absl::Status Write(std::string_view text);
  absl::Status WriteError() const;

  const std::string path_;
  const int descriptor_;
  bool is_regular_ = false;
  absl::Time synced_;
};

}  // namespace tandem
