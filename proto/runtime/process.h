#pragma once

#include <sys/types.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace tandem {

struct Command {
  std::string program;  // A file in the folder of the running program.
  std::vector<std::string> arguments;
  std::vector<std::string> hidden_variables;  // Left out of the child's environment.
  bool own_group = false;                     // Keeps the terminal's Ctrl-C from the child.
};

// A child whose standard output is a pipe to this process; it shares standard error and has no
// input. The kernel kills it when the thread that started it ends, however that happens.
class ChildProcess {
 public:
  static absl::StatusOr<std::unique_ptr<ChildProcess>> Start(const Command& command);
  ChildProcess(const ChildProcess&) = delete;
  ChildProcess& operator=(const ChildProcess&) = delete;
  ~ChildProcess();  // Kills the child if it still runs.

  // The pipe, to be polled. It is -1, which poll skips, once the output has ended.
  int output() const { return output_; }
  // Returns the whole lines written since the last call, without waiting.
  std::vector<std::string> ReadLines();

  void Signal(int signal);
  // Nothing while the child runs. Then OK for exit code 0, or else how it ended.
  std::optional<absl::Status> Ended();
  // Waits for the end, discarding output.
  absl::Status Wait();

 private:
  ChildProcess(std::string program, pid_t pid, int output)
      : program_(std::move(program)), pid_(pid), output_(output) {}
  void Reap(int options);

  std::string program_;
  pid_t pid_;
  int output_;
  std::string partial_line_;
  std::optional<absl::Status> end_;
};

}  // namespace tandem
