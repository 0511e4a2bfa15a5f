#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"

namespace tandem {

// Loads some small files again whenever their contents change. It compares contents, and not times,
// since Kubernetes updates a mounted Secret by swapping a link further up the path.
class FileWatch {
 public:
  // Reads the files and puts them in force. If it fails it must leave the old ones in force.
  using Load = std::function<absl::Status()>;

  // Calls `load` now, and fails if that does. Later calls come from the watch's own thread, which
  // logs their results.
  static absl::StatusOr<std::unique_ptr<FileWatch>> Start(std::vector<std::string> paths,
                                                          Load load);

 private:
  using Contents = std::vector<std::optional<std::string>>;  // Null for a file that is unreadable.

  FileWatch(std::vector<std::string> paths, Load load);

  Contents Read() const;
  void Poll();

  const std::vector<std::string> paths_;
  const Load load_;
  Contents seen_;         // At the last poll.
  bool in_force_ = true;  // Whether `seen_` has been loaded.
  absl::Status refusal_;  // Why it has not, if that has been logged.
  std::jthread thread_;
};

}  // namespace tandem
