// What the machine and this process's cgroups allow it. `root` stands for "/".
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace mxrec {

// File cache counts as free, since it is given back.
int64_t FreeBytes(const std::string& root = "");

// The least CPU quota, in cores, if there is any.
std::optional<double> CpuQuota(const std::string& root = "");

}  // namespace mxrec
