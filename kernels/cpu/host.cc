#include "kernels/cpu/host.h"

#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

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

// The folders of this process's control group and of all above it, whose limits hold too.
// `controller` is a hierarchy of version 1, or empty for version 2. A container's mount begins at
// one of the groups on that path, so the longest tail of the path that exists is taken.
std::vector<std::filesystem::path> GroupsOf(const std::filesystem::path& root,
                                            std::string_view controller) {
  std::vector<std::string> names;
  std::ifstream file(root / "proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {
    // For example 4:cpu,cpuacct:/system.slice/tandem.service
    const std::vector<std::string_view> parts = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (parts.size() < 3) continue;
    const std::set<std::string_view> controllers = absl::StrSplit(parts[1], ',');
    if (controllers.contains(controller)) names = absl::StrSplit(parts[2], '/', absl::SkipEmpty());
  }
  const std::filesystem::path mount = root / "sys/fs/cgroup" / controller;
  for (size_t first = 0; first < names.size(); ++first) {
    std::vector<std::filesystem::path> groups = {mount};
    for (size_t i = first; i < names.size(); ++i) groups.push_back(groups.back() / names[i]);
    std::error_code ignored;
    if (std::filesystem::exists(groups.back(), ignored)) return groups;
  }
  return {mount};
}

}  // namespace

size_t AvailableAddressSpace(const std::filesystem::path& root) {
  size_t room = SIZE_MAX;
  for (const auto& [resource, key] : {std::pair(RLIMIT_AS, "VmSize:"), {RLIMIT_DATA, "VmData:"}}) {
    rlimit limit{};
    if (getrlimit(resource, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) continue;
    const size_t used = NumberAfter(root / "proc/self/status", key).value_or(0) * 1024;
    room = std::min(room, limit.rlim_cur - std::min(limit.rlim_cur, used));
  }
  return room;
}

size_t AvailableMemory(const std::filesystem::path& root) {
  const std::optional<size_t> kibibytes = NumberAfter(root / "proc/meminfo", "MemAvailable:");
  size_t room = kibibytes ? *kibibytes * 1024 : sysconf(_SC_AVPHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const std::filesystem::path& group : GroupsOf(root, "")) {
    // Past memory.high a group is not killed, but slowed to a crawl.
    for (const char* limit : {"memory.max", "memory.high"}) {
      room = std::min(room, RoomInGroup(group, limit, "memory.current", ""));
    }
  }
  for (const std::filesystem::path& group : GroupsOf(root, "memory")) {
    room = std::min(room,
                    RoomInGroup(group, "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"));
  }
  return std::min(room, AvailableAddressSpace(root));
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
  for (const std::filesystem::path& group : GroupsOf(root, "")) {
    cap(NumberAt(group / "cpu.max"), NumberAt(group / "cpu.max", 1));
  }
  for (const std::filesystem::path& group : GroupsOf(root, "cpu")) {
    cap(NumberAt(group / "cpu.cfs_quota_us"), NumberAt(group / "cpu.cfs_period_us"));
  }
  return std::max<int>(1, count);
}

}  // namespace tandem::cpu
