// ScratchFile: space on a disk that lasts as long as this object, read and written many at a time.
//
// The file loses its name as soon as it is made, so no other job can meet it, and the system takes
// its space back however the process ends. It bypasses the page cache where the file system allows.
// Requests go out together through Linux's asynchronous calls, or else one by one.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <string>
#include <vector>

#include "core/base/buffer.h"

namespace mxrec {

// Memory that a transfer can use.
class SectorBuffer {
 public:
  static constexpr int64_t kMostSector = 4096;

  explicit SectorBuffer(int64_t bytes) : buffer_(bytes + kMostSector) {}
  char* data() const {
    return buffer_.data() + -reinterpret_cast<uintptr_t>(buffer_.data()) % kMostSector;
  }

 private:
  Buffer<char> buffer_;
};

// All three are multiples of the file's sector.
struct Transfer {
  int64_t offset;
  int64_t bytes;
  char* memory;
};

class ScratchFile {
 public:
  // Makes the folder if need be. Throws kResourceExhausted unless it can reserve the bytes.
  ScratchFile(const std::string& folder, const std::string& name, int64_t bytes);

  const std::string& path() const { return path_; }
  int64_t sector() const { return sector_; }

  // Any threads may call these at once. They throw kDataLoss, and name the file.
  void Read(const std::vector<Transfer>& transfers) const { Run(transfers, false); }
  void Write(const std::vector<Transfer>& transfers) const { Run(transfers, true); }

 private:
  struct Descriptor {
    int number = -1;
    ~Descriptor();
  };

  void BypassCache();
  void Run(const std::vector<Transfer>& transfers, bool writes) const;
  void RunOne(Transfer transfer, bool writes) const;

  std::string path_;
  Descriptor file_;
  int64_t sector_ = ScratchFile::kLeastSector;
  const pid_t owner_;

  static constexpr int64_t kLeastSector = 512;
};

}  // namespace mxrec
