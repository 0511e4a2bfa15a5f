#include "router/sampling/grammar/child_process.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <fstream>
#include <optional>
#include <string_view>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"

namespace tandem {
namespace {

// This gives a child a quarter of a contended core. At 19 a child would starve beside a CPU worker,
// and time out.
constexpr int kNiceIncrement = 5;

// Precedes the result or the error message on the pipe.
struct Header {
  int64_t code;
  uint64_t size;
};

// Lets this process take `bytes` more than it has. The limit on address space alone would miss what
// malloc has reserved and not used yet, which is up to 64 MiB.
void LimitMemory(size_t bytes) {
  // In pages: the address space, four other sizes, and writable memory.
  std::array<size_t, 6> pages{};
  std::ifstream statm("/proc/self/statm");
  for (size_t& count : pages) statm >> count;
  const auto set_limit = [&](auto resource, size_t used_pages) {
    const size_t most = used_pages * sysconf(_SC_PAGESIZE) + bytes;
    const rlimit limit{most, most};
    if (used_pages > 0) setrlimit(resource, &limit);
  };
  set_limit(RLIMIT_AS, pages.front());
  set_limit(RLIMIT_DATA, pages.back());
}

void WriteAll(int fd, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = write(fd, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) _exit(1);
    if (written > 0) bytes.remove_prefix(written);
  }
}

// SIGPROF will end this process once it has used so much processor time.
void LimitCpuTime(std::chrono::milliseconds time) {
  std::signal(SIGPROF, SIG_DFL);
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGPROF);
  pthread_sigmask(SIG_UNBLOCK, &signals, nullptr);
  const itimerval timer = {.it_value = {time.count() / 1000, time.count() % 1000 * 1000}};
  setitimer(ITIMER_PROF, &timer, nullptr);
}

[[noreturn]] void ChildMain(const std::function<absl::StatusOr<std::string>()>& work,
                            const ChildLimits& limits, pid_t parent, int pipe) {
  DieWithParent(parent);
  close(STDERR_FILENO);  // What a crash prints does not belong in the router's log.
  for (const int signal : {SIGSEGV, SIGBUS, SIGABRT, SIGFPE, SIGILL}) std::signal(signal, SIG_DFL);
  setpriority(PRIO_PROCESS, 0, getpriority(PRIO_PROCESS, 0) + kNiceIncrement);
  LimitCpuTime(limits.cpu_time);
  const rlimit no_core{0, 0};
  setrlimit(RLIMIT_CORE, &no_core);
  LimitMemory(limits.memory_bytes);
  try {
    const absl::StatusOr<std::string> result = work();
    const std::string_view body = result.ok() ? *result : result.status().message();
    const Header header{result.status().raw_code(), body.size()};
    WriteAll(pipe, {reinterpret_cast<const char*>(&header), sizeof(header)});
    WriteAll(pipe, body);
  } catch (...) {
    _exit(1);
  }
  _exit(0);
}

// Nothing if the child ended without a whole result.
std::optional<absl::StatusOr<std::string>> ReadResult(int pipe, const ChildLimits& limits) {
  const auto deadline = std::chrono::steady_clock::now() + limits.wall_time;
  std::string bytes;
  std::array<char, 1 << 16> buffer;
  while (true) {
    const auto time_left =
        std::chrono::ceil<std::chrono::milliseconds>(deadline - std::chrono::steady_clock::now());
    if (time_left.count() <= 0) {
      return absl::UnavailableError(absl::StrCat("got too little processor time to end within ",
                                                 limits.wall_time.count(), " ms"));
    }
    pollfd readable{.fd = pipe, .events = POLLIN};
    if (poll(&readable, 1, time_left.count()) <= 0) continue;
    const ssize_t count = read(pipe, buffer.data(), buffer.size());
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return std::nullopt;
    bytes.append(buffer.data(), count);
    if (bytes.size() < sizeof(Header)) continue;
    Header header;
    std::memcpy(&header, bytes.data(), sizeof(header));
    if (header.size > limits.result_bytes) {
      return absl::OutOfRangeError(
          absl::StrCat("gave a result of more than ", limits.result_bytes >> 20, " MiB"));
    }
    if (bytes.size() < sizeof(header) + header.size) continue;
    bytes.erase(0, sizeof(header));
    if (header.code == 0) return bytes;
    return absl::Status(static_cast<absl::StatusCode>(header.code), bytes);
  }
}

absl::Status WhyItEnded(int wait_status, const ChildLimits& limits) {
  const int signal = WIFSIGNALED(wait_status) ? WTERMSIG(wait_status) : 0;
  if (signal == SIGPROF) {
    return absl::DeadlineExceededError(
        absl::StrCat("took more than ", limits.cpu_time.count(), " ms of processor time"));
  }
  if (signal == SIGKILL) return absl::UnavailableError("was killed, perhaps for want of memory");
  return absl::ResourceExhaustedError(
      absl::StrCat("crashed, or needed more than ", limits.memory_bytes >> 20, " MiB of memory"));
}

absl::Status CouldNotStart(int error) {
  return absl::UnavailableError(absl::ErrnoToStatus(error, "could not start").message());
}

}  // namespace

void DieWithParent(pid_t parent) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) _exit(1);  // It ended before that call.
}

absl::StatusOr<std::string> RunInChild(const std::function<absl::StatusOr<std::string>()>& work,
                                       const ChildLimits& limits) {
  std::array<int, 2> pipe;
  if (pipe2(pipe.data(), O_CLOEXEC) != 0) return CouldNotStart(errno);
  const pid_t parent = getpid();
  const pid_t child = fork();
  if (child == 0) ChildMain(work, limits, parent, pipe[1]);
  const int fork_error = errno;
  close(pipe[1]);
  const absl::Cleanup close_pipe = [&] { close(pipe[0]); };
  if (child < 0) return CouldNotStart(fork_error);
  std::optional<absl::StatusOr<std::string>> result = ReadResult(pipe[0], limits);
  if (result) kill(child, SIGKILL);
  int wait_status = 0;
  TEMP_FAILURE_RETRY(waitpid(child, &wait_status, 0));
  if (!result) return WhyItEnded(wait_status, limits);
  return *std::move(result);
}

}  // namespace tandem
