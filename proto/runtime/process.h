#pragma once

#include <sys/types.h>

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"

namespace tandem {

struct Command {
  std::string program;  // A file in the folder of the running program, or an absolute path.
  std::vector<std::string> arguments;
  std::vector<std::string> hidden_variables;  // Left out of the child's environment.
  // Gives the child its own process group, which the terminal's Ctrl-C does not reach.
  bool own_group = false;
  std::optional<int> input;  // A descriptor for its standard input, in place of /dev/null.
};

// A child whose standard output is a pipe to this process. It shares standard error, and inherits
// no other descriptor. The kernel kills it when the thread that started it ends, however that
// happens. Not thread-safe.
class ChildProcess {
 public:
  static absl::StatusOr<std::unique_ptr<ChildProcess>> Start(const Command& command);
  ~ChildProcess();  // Kills the child if it still runs.

  // The pipe's descriptor, to be polled. It is -1, which poll skips, once the output has ended.
  int output() const { return output_; }
  // Returns the whole lines written since the last call, without waiting.
  std::vector<std::string> ReadLines();

  // Does nothing once the child has ended.
  void Signal(int signal);
  // Nothing while the child runs. Then OK for exit code 0, or else an error that says how it ended.
  std::optional<absl::Status> Ended();
  // Waits for the child to end, and discards its output.
  absl::Status Wait();

 private:
  ChildProcess(std::string program, pid_t pid, int output)
      : program_(std::move(program)), pid_(pid), output_(output) {}

  void Reap(int options);  // Sets `end_` if waitpid, with these options, finds the child ended.

  const std::string program_;
  const pid_t pid_;
  int output_;
  std::optional<absl::Status> end_;
  std::string partial_line_;
};

}  // namespace tandem
