#include "core/base/limits.h"

#include <algorithm>
#include <fstream>
#include <vector>

namespace mxrec {
namespace {

constexpr int64_t kUnlimited = INT64_MAX;

// The number after the word `key` in a file, or its first number if the key is empty.
int64_t ReadNumber(const std::string& path, const std::string& key, int64_t otherwise) {
  std::ifstream file(path);
  for (std::string word; word != key && file >> word;) continue;
  int64_t number;
  return file >> number ? number : otherwise;
}

struct Cgroup {
  std::string folder;
  bool v1;
};

// This process's cgroups that may have the controller, with their ancestors. In a container the
// group's own folder is often absent, and the mount stands for it.
std::vector<Cgroup> Cgroups(const std::string& root, const std::string& controller) {
  std::vector<Cgroup> found;
  std::ifstream file(root + "/proc/self/cgroup");
  for (std::string number, names, group; std::getline(file, number, ':') &&
                                         std::getline(file, names, ':') &&
                                         std::getline(file, group);) {
    const bool v1 = !names.empty();
    if (v1 && ("," + names + ",").find("," + controller + ",") == std::string::npos) continue;
    const std::string mount = root + "/sys/fs/cgroup" + (v1 ? "/" + controller : "");
    for (;; group.erase(group.rfind('/'))) {
      found.push_back({mount + group + "/", v1});
      if (group.find('/') == std::string::npos) break;
    }
  }
  return found;
}

}  // namespace

int64_t FreeBytes(const std::string& root) {
  int64_t room = ReadNumber(root + "/proc/meminfo", "MemAvailable:", kUnlimited / 1024) * 1024;
  for (const Cgroup& group : Cgroups(root, "memory")) {
    const auto read = [&](const char* v1, const char* v2, int64_t otherwise) {
      return ReadNumber(group.folder + (group.v1 ? v1 : v2), "", otherwise);
    };
    const auto cached = [&](const std::string& key) {
      return ReadNumber(group.folder + "memory.stat", (group.v1 ? "total_" : "") + key, 0);
    };
    const int64_t limit = read("memory.limit_in_bytes", "memory.max", kUnlimited);
    if (limit >= kUnlimited / 2) continue;
    room = std::min(room, limit - read("memory.usage_in_bytes", "memory.current", 0) +
                              cached("active_file") + cached("inactive_file"));
  }
  return room;
}

std::optional<double> CpuQuota(const std::string& root) {
  std::optional<double> least;
  for (const Cgroup& group : Cgroups(root, "cpu")) {
    int64_t quota = 0, period = 0;  // No quota reads as -1 or, from "max", as 0.
    if (group.v1) {
      quota = ReadNumber(group.folder + "cpu.cfs_quota_us", "", 0);
      period = ReadNumber(group.folder + "cpu.cfs_period_us", "", 0);
    } else {
      std::ifstream(group.folder + "cpu.max") >> quota >> period;
    }
    if (quota <= 0 || period <= 0) continue;
    const double cores = static_cast<double>(quota) / period;
    least = std::min(cores, least.value_or(cores));
  }
  return least;
}

}  // namespace mxrec
