#include "kernels/cpu/host.h"

#include <gtest/gtest.h>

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

}  // namespace
}  // namespace tandem::cpu
