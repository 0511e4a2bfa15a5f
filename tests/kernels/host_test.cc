#include "kernels/cpu/host.h"

#include <gtest/gtest.h>
#include <sys/resource.h>

#include "tests/temporary_folder.h"

namespace tandem::cpu {
namespace {

TEST(Host, ObeysTheContainersLimits) {
  const TemporaryFolder root;
  root.Write("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable: 8000 kB\n");
  root.Write("sys/fs/cgroup/memory.max", "max\n");
  EXPECT_EQ(AvailableMemory(root.path()), 8000 * 1024);
  root.Write("sys/fs/cgroup/memory.max", "5000\n");
  root.Write("sys/fs/cgroup/memory.current", "4000\n");
  root.Write("sys/fs/cgroup/memory.stat", "anon 1000\ninactive_file 2000\nactive_file 1000\n");
  EXPECT_EQ(AvailableMemory(root.path()), 4000);
  root.Write("sys/fs/cgroup/cpu.max", "50000 100000\n");
  EXPECT_EQ(AvailableCores(root.path()), 1);
}

TEST(Host, ObeysTheLimitsOfEveryGroupAboveIt) {
  const TemporaryFolder root;
  root.Write("proc/meminfo", "MemAvailable: 8000 kB\n");
  root.Write("proc/self/cgroup", "0::/user.slice/job.scope\n");
  root.Write("sys/fs/cgroup/other.slice/memory.max", "10\n");
  root.Write("sys/fs/cgroup/user.slice/job.scope/memory.max", "7000\n");
  EXPECT_EQ(AvailableMemory(root.path()), 7000);
  root.Write("sys/fs/cgroup/user.slice/memory.max", "9000\n");
  root.Write("sys/fs/cgroup/user.slice/memory.current", "3000\n");
  EXPECT_EQ(AvailableMemory(root.path()), 6000);
  root.Write("sys/fs/cgroup/user.slice/job.scope/memory.high", "5000\n");
  EXPECT_EQ(AvailableMemory(root.path()), 5000);
  root.Write("sys/fs/cgroup/user.slice/cpu.max", "100000 100000\n");
  EXPECT_EQ(AvailableCores(root.path()), 1);
}

TEST(Host, FindsItsGroupWhereOnlyAPartOfTheTreeIsMounted) {
  const TemporaryFolder root;
  root.Write("proc/meminfo", "MemAvailable: 8000 kB\n");
  root.Write("proc/self/cgroup", "0::/docker/abc/job\n");
  root.Write("sys/fs/cgroup/memory.max", "9000\n");
  EXPECT_EQ(AvailableMemory(root.path()), 9000);
  root.Write("sys/fs/cgroup/job/memory.max", "2000\n");
  EXPECT_EQ(AvailableMemory(root.path()), 2000);
}

TEST(Host, NamesThePoolByTheMachineAndTheNearestLimit) {
  const TemporaryFolder root;
  const auto pool_of = [&](const std::string& job) {
    root.Write("proc/self/cgroup", "0::/pod/" + job + "\n");
    return MemoryPool(root.path());
  };
  root.Write("proc/sys/kernel/random/boot_id", "one\n");
  root.Write("sys/fs/cgroup/pod/a/memory.max", "max\n");
  root.Write("sys/fs/cgroup/pod/b/memory.max", "max\n");
  const std::string machine = pool_of("a");
  EXPECT_EQ(pool_of("b"), machine);
  root.Write("proc/sys/kernel/random/boot_id", "another\n");
  EXPECT_NE(pool_of("a"), machine);
  root.Write("sys/fs/cgroup/pod/memory.max", "9000\n");
  EXPECT_EQ(pool_of("a"), pool_of("b"));
  root.Write("sys/fs/cgroup/pod/b/memory.max", "4000\n");
  EXPECT_NE(pool_of("a"), pool_of("b"));
}

TEST(Host, ObeysUlimit) {
  constexpr rlim_t kLimit = rlim_t{1} << 50;  // Too high to disturb a sanitizer.
  const TemporaryFolder root;
  root.Write("proc/meminfo", "MemAvailable: 8000 kB\n");
  root.Write("proc/self/status", "VmSize: 1099511627773 kB\nVmData: 1099511627771 kB\n");
  for (const auto& [resource, room] : {std::pair(RLIMIT_AS, 3072), {RLIMIT_DATA, 5120}}) {
    rlimit before{};
    ASSERT_EQ(getrlimit(resource, &before), 0);
    if (before.rlim_max < kLimit) GTEST_SKIP() << "a lower ulimit is in force";
    const rlimit lowered = {kLimit, before.rlim_max};
    ASSERT_EQ(setrlimit(resource, &lowered), 0);
    EXPECT_EQ(AvailableMemory(root.path()), room);
    ASSERT_EQ(setrlimit(resource, &before), 0);
  }
}

}  // namespace
}  // namespace tandem::cpu
