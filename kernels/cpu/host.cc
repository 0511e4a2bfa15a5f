#include "kernels/cpu/host.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <optional>
#include <set>
#include <string>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

namespace tandem::cpu {
namespace {

// The word at `place` in the file, if it is a number. A limit that is not set reads "max" or -1.
std::optional<size_t> NumberAt(const std::filesystem::path& path, int place = 0) {
  std::ifstream file(path);
  std::string word;
  for (int i = 0; i <= place; ++i) file >> word;
  size_t value = 0;
  return file && absl::SimpleAtoi(word, &value) ? std::optional(value) : std::nullopt;
}

std::optional<size_t> NumberAfter(const std::filesystem::path& path, std::string_view key) {
  std::ifstream file(path);
  size_t value = 0;
  for (std::string word; file >> word;) {
    if (word == key && file >> value) return value;
  }
  return std::nullopt;
}

// A control group's usage counts the file cache, which the kernel gives back on demand.
size_t RoomInGroup(const std::filesystem::path& group, const char* limit_file,
                   const char* usage_file, std::string_view prefix) {
  const size_t limit = NumberAt(group / limit_file).value_or(SIZE_MAX);
  size_t used = NumberAt(group / usage_file).value_or(0);
  for (const char* key : {"active_file", "inactive_file"}) {
    used -=
        std::min(used, NumberAfter(group / "memory.stat", absl::StrCat(prefix, key)).value_or(0));
  }
  return limit - std::min(limit, used);
}

}  // namespace

size_t AvailableMemory(const std::filesystem::path& root) {
  const std::filesystem::path group = root / "sys/fs/cgroup";
  const std::optional<size_t> kibibytes = NumberAfter(root / "proc/meminfo", "MemAvailable:");
  const size_t machine =
      kibibytes ? *kibibytes * 1024 : sysconf(_SC_AVPHYS_PAGES) * sysconf(_SC_PAGESIZE);
  return std::min(
      {machine, RoomInGroup(group, "memory.max", "memory.current", ""),
       RoomInGroup(group / "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")});
}

int AvailableCores(const std::filesystem::path& root) {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) != 0) return 1;
  std::set<std::string> cores;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    std::string siblings = absl::StrCat(cpu);
    std::ifstream(root / absl::StrCat("sys/devices/system/cpu/cpu", cpu) /
                  "topology/thread_siblings_list") >>
        siblings;
    cores.insert(siblings);
  }
  size_t count = cores.size();
  const auto cap = [&](std::optional<size_t> quota, std::optional<size_t> period) {
    if (quota && period.value_or(0) > 0) count = std::min(count, *quota / *period);
  };
  const std::filesystem::path group = root / "sys/fs/cgroup";
  cap(NumberAt(group / "cpu.max"), NumberAt(group / "cpu.max", 1));
  cap(NumberAt(group / "cpu/cpu.cfs_quota_us"), NumberAt(group / "cpu/cpu.cfs_period_us"));
  return std::max<int>(1, count);
}

}  // namespace tandem::cpu
