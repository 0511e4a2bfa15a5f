#include "deploy/cli/interrupts.h"

#include <poll.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "absl/log/check.h"

namespace tandem {
namespace {

absl::Status Interruption() { return absl::CancelledError("interrupted"); }

}  // namespace

bool IsInterruption(const absl::Status& status) { return status == Interruption(); }

Interrupts::Interrupts() {
  signal(SIGPIPE, SIG_IGN);
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGINT);
  sigaddset(&signals, SIGTERM);
  struct sigaction hangup{};
  sigaction(SIGHUP, nullptr, &hangup);
  if (hangup.sa_handler != SIG_IGN) sigaddset(&signals, SIGHUP);  // Ignored under nohup.
  sigprocmask(SIG_BLOCK, &signals, nullptr);
  descriptor_ = signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK);
  PCHECK(descriptor_ >= 0);
}

Interrupts::~Interrupts() { close(descriptor_); }

int Interrupts::Pending() {
  signalfd_siginfo info{};
  if (pending_ == 0 && read(descriptor_, &info, sizeof(info)) == sizeof(info)) {
    pending_ = static_cast<int>(info.ssi_signo);
  }
  return pending_;
}

absl::Status Interrupts::Check() { return Pending() == 0 ? absl::OkStatus() : Interruption(); }

bool Interrupts::Wait(const std::vector<int>& descriptors, absl::Duration timeout) {
  std::vector<pollfd> polled = {{.fd = descriptor_, .events = POLLIN}};
  for (const int descriptor : descriptors) polled.push_back({.fd = descriptor, .events = POLLIN});
  poll(polled.data(), polled.size(), static_cast<int>(absl::ToInt64Milliseconds(timeout)));
  return std::any_of(polled.begin() + 1, polled.end(),
                     [](const pollfd& entry) { return entry.revents != 0; });
}

}  // namespace tandem
