#include "kernels/cpu/host.h"

#include <sched.h>
#include <sys/resource.h>
#include <sys/stat.h>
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
#include "absl/strings/strip.h"

namespace tandem::cpu {
namespace {

// Word number `index` of the file, if it is a number. A limit that is not set reads "max".
std::optional<size_t> NumberAt(const std::filesystem::path& path, int index = 0) {
  std::ifstream file(path);
  std::string word;
  for (int i = 0; i <= index; ++i) file >> word;
  size_t value = 0;
  return file && absl::SimpleAtoi(word, &value) ? std::optional(value) : std::nullopt;
}

// The number that follows the word `key` in the file.
std::optional<size_t> NumberAfter(const std::filesystem::path& path, std::string_view key) {
  std::ifstream file(path);
  size_t value = 0;
  for (std::string word; file >> word;) {
    if (word == key && file >> value) return value;
  }
  return std::nullopt;
}

// The bytes that a control group may still take under the limit in `limit_file`.
size_t RoomInGroup(const std::filesystem::path& group, const char* limit_file) {
  const size_t limit = NumberAt(group / limit_file).value_or(SIZE_MAX);
  size_t used = NumberAt(group / "memory.current").value_or(0);
  // The usage counts the file cache, which the kernel gives back on demand.
  for (const char* key : {"active_file", "inactive_file"}) {
    const size_t cached = NumberAfter(group / "memory.stat", key).value_or(0);
    used -= std::min(used, cached);
  }
  return limit - std::min(limit, used);
}

// The folders of this process's control group (version 2) and of all above it, whose limits hold
// too. A container's mount begins at one of the groups on that path, so the longest tail of the
// path that exists is taken.
std::vector<std::filesystem::path> ControlGroups(const std::filesystem::path& root) {
  std::vector<std::string> names;
  std::ifstream file(root / "proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {
    // For example 0::/system.slice/tandem.service
    std::string_view path = line;
    if (absl::ConsumePrefix(&path, "0::")) names = absl::StrSplit(path, '/', absl::SkipEmpty());
  }
  const std::filesystem::path mount = root / "sys/fs/cgroup";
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
  for (const std::filesystem::path& group : ControlGroups(root)) {
    // Past memory.high a group is not killed, but slowed to a crawl.
    for (const char* limit : {"memory.max", "memory.high"}) {
      room = std::min(room, RoomInGroup(group, limit));
    }
  }
  return std::min(room, AvailableAddressSpace(root));
}

std::string MemoryPool(const std::filesystem::path& root) {
  std::string boot;
  std::ifstream(root / "proc/sys/kernel/random/boot_id") >> boot;
  struct stat limited = {};  // A group's inode is the same in every mount.
  for (const std::filesystem::path& group : ControlGroups(root)) {
    if (NumberAt(group / "memory.max") || NumberAt(group / "memory.high")) {
      stat(group.c_str(), &limited);
    }
  }
  return absl::StrCat(boot, "/", limited.st_ino);
}

int AvailableCores(const std::filesystem::path& root) {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) != 0) return 1;
  // The hardware threads of one core have the same list of siblings.
  std::set<std::string> cores;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    std::ifstream file(
        root / absl::StrCat("sys/devices/system/cpu/cpu", cpu, "/topology/thread_siblings_list"));
    std::string siblings = absl::StrCat(cpu);  // Stays so if the file is missing.
    file >> siblings;
    cores.insert(siblings);
  }
  size_t count = cores.size();
  for (const std::filesystem::path& group : ControlGroups(root)) {
    // The group may use `quota` microseconds of CPU time in every `period`.
    const std::optional<size_t> quota = NumberAt(group / "cpu.max", 0);
    const size_t period = NumberAt(group / "cpu.max", 1).value_or(0);
    if (quota && period > 0) count = std::min(count, *quota / period);
  }
  return std::max<int>(1, count);
}

}  // namespace tandem::cpu
