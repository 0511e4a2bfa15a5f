#include "proto/runtime/process.h"

#include <gmock/gmock.h>
#include <poll.h>

#include <csignal>
#include <cstdlib>
#include <thread>

#include "tests/status_helpers.h"

namespace tandem {
namespace {

Command Shell(const std::string& script) {
  return {.program = "/bin/sh", .arguments = {"-c", script}};
}

TEST(ChildProcess, GivesWholeLinesAndHowItEnded) {
  setenv("SHOWN", "yes", 1);
  setenv("HIDDEN", "no", 1);
  Command command = Shell("printf a; cat; echo $SHOWN$HIDDEN; echo b; exit 3");
  command.hidden_variables = {"HIDDEN"};
  const auto child = Must(ChildProcess::Start(command));
  std::vector<std::string> lines;
  while (child->output() >= 0) {
    pollfd readable{.fd = child->output(), .events = POLLIN};
    poll(&readable, 1, -1);
    std::ranges::move(child->ReadLines(), std::back_inserter(lines));
  }
  EXPECT_THAT(lines, testing::ElementsAre("ayes", "b"));
  EXPECT_EQ(child->Wait().message(), "/bin/sh exited with code 3");
  EXPECT_EQ(child->Ended(), child->Wait());
}

TEST(ChildProcess, TakesSignalsAndDoesNotMakeItsReaderWait) {
  const auto child = Must(ChildProcess::Start(Shell("exec sleep 600")));
  EXPECT_THAT(child->ReadLines(), testing::IsEmpty());
  EXPECT_EQ(child->Ended(), std::nullopt);
  child->Signal(SIGTERM);
  EXPECT_THAT(child->Wait().message(), testing::HasSubstr("signal 15"));
}

TEST(ChildProcess, DiesWithTheThreadThatStartedIt) {
  std::unique_ptr<ChildProcess> child;
  std::thread([&] { child = Must(ChildProcess::Start(Shell("exec sleep 600"))); }).join();
  EXPECT_THAT(child->Wait().message(), testing::HasSubstr("signal 9"));
}

TEST(ChildProcess, NamesAProgramThatCannotRun) {
  EXPECT_THAT(ChildProcess::Start({.program = "absent"}).status().message(),
              testing::HasSubstr("/absent, which belongs beside"));
  EXPECT_THAT(ChildProcess::Start({.program = "/"}).status().message(),
              testing::HasSubstr("cannot start /"));
}

}  // namespace
}  // namespace tandem
