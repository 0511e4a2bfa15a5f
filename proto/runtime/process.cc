// Boost.Process would do this, but its packaged library brings 4 MB of ICU and others into the
// release, and we would still need our own code between fork and exec.

#include "proto/runtime/process.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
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

constexpr int kCannotExecute = 127;

int HighestDescriptor() {
  int highest = STDERR_FILENO;
  std::error_code ignored;  // Start has just read /proc.
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", ignored)) {
    highest = std::max(highest, std::stoi(entry.path().filename()));
  }
  return highest;
}

// Runs between fork and exec, where only async-signal-safe calls are allowed. Returns only on
// failure, with errno set.
void BecomeChild(const Command& command, pid_t parent, int output, int highest, char** argv,
                 char** envp) {
  // The second test catches a parent that died before the first call.
  if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent) return;
  if (command.own_group) {
    setpgid(0, 0);
    signal(SIGTTOU, SIG_IGN);  // Lets a background group write to a terminal set to `tostop`.
  }
  // Ignored and blocked signals would stay so across exec.
  signal(SIGPIPE, SIG_DFL);
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  dup2(output, STDOUT_FILENO);
  dup2(command.input ? *command.input : open("/dev/null", O_RDONLY), STDIN_FILENO);
  for (int other = STDERR_FILENO + 1; other <= highest; ++other) fcntl(other, F_SETFD, FD_CLOEXEC);
  execve(argv[0], argv, envp);
}

}  // namespace

absl::StatusOr<std::unique_ptr<ChildProcess>> ChildProcess::Start(const Command& command) {
  std::error_code error;
  const std::filesystem::path self = std::filesystem::read_symlink("/proc/self/exe", error);
  if (error) return absl::ErrnoToStatus(error.value(), "cannot find the running program");
  std::vector<std::string> words = {self.parent_path() / command.program};
  if (access(words[0].c_str(), X_OK) != 0) {
    return absl::ErrnoToStatus(
        errno,
        absl::StrCat("cannot run ", words[0], ", which belongs beside ", self.filename().string()));
  }
  words.insert(words.end(), command.arguments.begin(), command.arguments.end());
  std::vector<char*> argv(words.size() + 1);
  std::ranges::transform(words, argv.begin(), [](std::string& word) { return word.data(); });
  std::vector<char*> envp;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view name(*entry, std::strcspn(*entry, "="));
    if (std::ranges::count(command.hidden_variables, name) == 0) envp.push_back(*entry);
  }
  envp.push_back(nullptr);

  // The child writes errno to `failure`, or else closes it by exec. Until then it would not die
  // with this thread, so we wait.
  int output[2];
  int failure[2];
  if (pipe2(output, O_CLOEXEC) != 0) return absl::ErrnoToStatus(errno, "cannot create a pipe");
  if (pipe2(failure, O_CLOEXEC) != 0) {
    const int cause = errno;
    close(output[0]);
    close(output[1]);
    return absl::ErrnoToStatus(cause, "cannot create a pipe");
  }
  signal(SIGCHLD, SIG_DFL);  // If inherited as ignored, it would discard the child's exit code.
  const pid_t parent = getpid();
  const int highest = HighestDescriptor();
  const pid_t pid = fork();
  if (pid == 0) {
    BecomeChild(command, parent, output[1], highest, argv.data(), envp.data());
    std::ignore = write(failure[1], &errno, sizeof(errno));
    _exit(kCannotExecute);
  }
  int cause = pid < 0 ? errno : 0;
  close(output[1]);
  close(failure[1]);
  std::ignore = TEMP_FAILURE_RETRY(read(failure[0], &cause, sizeof(cause)));
  close(failure[0]);
  if (cause != 0) {
    close(output[0]);
    if (pid > 0) TEMP_FAILURE_RETRY(waitpid(pid, nullptr, 0));
    return absl::ErrnoToStatus(cause, absl::StrCat("cannot start ", words[0]));
  }
  fcntl(output[0], F_SETFL, O_NONBLOCK);
  return std::unique_ptr<ChildProcess>(new ChildProcess(command.program, pid, output[0]));
}

ChildProcess::~ChildProcess() {
  Signal(SIGKILL);
  Reap(0);
  if (output_ >= 0) close(output_);
}

std::vector<std::string> ChildProcess::ReadLines() {
  std::vector<std::string> lines;
  if (output_ < 0) return lines;
  char buffer[1 << 16];  // All that a pipe holds.
  const ssize_t count = read(output_, buffer, sizeof(buffer));
  if (count == 0) close(std::exchange(output_, -1));
  for (ssize_t i = 0; i < count; ++i) {
    if (buffer[i] == '\n') {
      lines.push_back(std::exchange(partial_line_, {}));
    } else {
      partial_line_ += buffer[i];
    }
  }
  return lines;
}

void ChildProcess::Signal(int signal) {
  if (!end_) kill(pid_, signal);
}

std::optional<absl::Status> ChildProcess::Ended() {
  Reap(WNOHANG);
  return end_;
}

absl::Status ChildProcess::Wait() {
  while (output_ >= 0) {
    pollfd ready{.fd = output_, .events = POLLIN};
    poll(&ready, 1, -1);
    ReadLines();
  }
  Reap(0);
  return *end_;
}

void ChildProcess::Reap(int options) {
  if (end_) return;
  int status = 0;
  const pid_t result = TEMP_FAILURE_RETRY(waitpid(pid_, &status, options));
  if (result == 0) return;
  if (result < 0) {
    end_ = absl::ErrnoToStatus(errno, absl::StrCat("cannot wait for ", program_));
  } else if (WIFSIGNALED(status)) {
    end_ = absl::AbortedError(absl::StrCat(program_, " was ended by signal ", WTERMSIG(status),
                                           " (", strsignal(WTERMSIG(status)), ")"));
  } else if (WEXITSTATUS(status) != 0) {
    end_ = absl::UnknownError(absl::StrCat(program_, " exited with code ", WEXITSTATUS(status)));
  } else {
    end_ = absl::OkStatus();
  }
}

}  // namespace tandem
