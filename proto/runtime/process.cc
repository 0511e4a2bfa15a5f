#include "proto/runtime/process.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <boost/asio/io_context.hpp>
#include <boost/asio/posix/stream_descriptor.hpp>
#include <boost/asio/readable_pipe.hpp>
#include <boost/process/v2/environment.hpp>
#include <boost/process/v2/process.hpp>
#include <boost/process/v2/stdio.hpp>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <string_view>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"

namespace tandem {
namespace {

namespace bp = boost::process::v2;

// What Boost.Process does for us in the child, between fork and exec. Only async-signal-safe calls
// are allowed there.
struct ChildSetup {
  template <class... Unused>
  boost::system::error_code on_exec_setup(Unused&&... /*unused*/) const {
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0) return {errno, boost::system::system_category()};
    if (getppid() != parent) _exit(1);  // The parent died before that call.
    if (own_group) {
      setpgid(0, 0);
      signal(SIGTTOU, SIG_IGN);  // Lets a background group write to a terminal set to `tostop`.
    }
    // Ignored and blocked signals would stay so across exec.
    signal(SIGPIPE, SIG_DFL);
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, nullptr);
    return {};
  }

  pid_t parent;
  bool own_group;
};

// This process's variables as NAME=VALUE, but for the hidden ones.
std::vector<std::string> EnvironmentWithout(const std::vector<std::string>& hidden) {
  std::vector<std::string> variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view name(*entry, std::strcspn(*entry, "="));
    if (std::ranges::count(hidden, name) == 0) variables.emplace_back(*entry);
  }
  return variables;
}

absl::Status DescribeEnd(std::string_view program, int wait_status) {
  if (WIFSIGNALED(wait_status)) {
    const int signal = WTERMSIG(wait_status);
    return absl::AbortedError(
        absl::StrCat(program, " was ended by signal ", signal, " (", strsignal(signal), ")"));
  }
  if (WEXITSTATUS(wait_status) == 0) return absl::OkStatus();
  return absl::UnknownError(absl::StrCat(program, " exited with code ", WEXITSTATUS(wait_status)));
}

}  // namespace

struct ChildProcess::Handles {
  boost::asio::io_context context{1};  // Never run, since no operation is asynchronous.
  boost::asio::posix::stream_descriptor output{context};
  bp::process process{context.get_executor()};
};

ChildProcess::ChildProcess(std::string program)
    : program_(std::move(program)), handles_(std::make_unique<Handles>()) {}

ChildProcess::~ChildProcess() = default;

absl::StatusOr<std::unique_ptr<ChildProcess>> ChildProcess::Start(const Command& command) {
  std::error_code error;
  const std::filesystem::path self = std::filesystem::read_symlink("/proc/self/exe", error);
  if (error) return absl::ErrnoToStatus(error.value(), "cannot find the running program");
  const std::string path = self.parent_path() / command.program;
  if (access(path.c_str(), X_OK) != 0) {
    return absl::ErrnoToStatus(errno, absl::StrCat("cannot run ", path, ", which belongs beside ",
                                                   self.filename().string()));
  }
  try {
    std::unique_ptr<ChildProcess> child(new ChildProcess(command.program));
    Handles& handles = *child->handles_;
    // Boost.Process has just set a handler for asynchronous waits, which we never make. It would
    // interrupt other threads' system calls.
    signal(SIGCHLD, SIG_DFL);
    boost::asio::readable_pipe output(handles.context);
    bp::process_stdio streams{.in = nullptr, .out = output};
    if (command.input) streams.in = *command.input;
    const std::vector<std::string> variables = EnvironmentWithout(command.hidden_variables);
    handles.process =
        bp::process(handles.context, path, command.arguments, streams,
                    bp::process_environment(variables), ChildSetup{getpid(), command.own_group});
    handles.output.assign(output.release());
    handles.output.non_blocking(true);
    return child;
  } catch (const boost::system::system_error& failure) {
    return absl::ErrnoToStatus(failure.code().value(), absl::StrCat("cannot start ", path));
  }
}

int ChildProcess::output() const { return handles_->output.native_handle(); }

std::vector<std::string> ChildProcess::ReadLines() {
  std::array<char, 1 << 16> buffer;  // All that a pipe holds.
  boost::system::error_code error;
  const size_t count = handles_->output.read_some(boost::asio::buffer(buffer), error);
  if (error == boost::asio::error::eof) handles_->output.close();
  std::vector<std::string> lines;
  for (const char byte : std::string_view(buffer.data(), count)) {
    if (byte == '\n') {
      lines.push_back(std::exchange(partial_line_, {}));
    } else {
      partial_line_ += byte;
    }
  }
  return lines;
}

void ChildProcess::Signal(int signal) {
  if (!Ended()) kill(handles_->process.id(), signal);
}

std::optional<absl::Status> ChildProcess::Ended() {
  boost::system::error_code error;
  if (handles_->process.running(error)) return std::nullopt;
  if (error) return absl::ErrnoToStatus(error.value(), absl::StrCat("cannot wait for ", program_));
  return DescribeEnd(program_, handles_->process.native_exit_code());
}

absl::Status ChildProcess::Wait() {
  boost::system::error_code ignored;  // Ended reports a failure to wait.
  while (handles_->output.is_open()) {
    std::ignore = handles_->output.wait(boost::asio::posix::stream_descriptor::wait_read, ignored);
    ReadLines();
  }
  handles_->process.wait(ignored);
  return Ended().value();
}

}  // namespace tandem
