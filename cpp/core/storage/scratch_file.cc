#include "core/storage/scratch_file.h"

#include <fcntl.h>
#include <linux/aio_abi.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <system_error>
#include <utility>

#include "core/base/error.h"
#include "core/base/lock.h"

namespace mxrec {
namespace {

constexpr int64_t kDepth = 256;  // Requests under way.

std::string Reason(int error) { return std::generic_category().message(error); }

// Those that fail show when the file is made.
void MakeFolders(const std::string& folder) {
  for (size_t end = 0; end != std::string::npos;) {
    end = folder.find('/', end + 1);
    mkdir(folder.substr(0, end).c_str(), 0777);
  }
}

// One of the kernel's queues of requests. They are kept for reuse, as ending one takes long.
class Queue {
 public:
  Queue() {
    const Global<Idle> idle;
    if (idle->owner != getpid()) *idle = {getpid(), {}};  // A fork leaves them behind.
    if (!idle->contexts.empty()) {
      context_ = idle->contexts.back();
      idle->contexts.pop_back();
    } else if (syscall(SYS_io_setup, kDepth, &context_) != 0) {
      context_ = 0;
    }
  }
  ~Queue() {
    if (context_ != 0) Global<Idle>()->contexts.push_back(context_);
  }
  Queue(const Queue&) = delete;

  // Sets `done` for each transfer that has succeeded whole. None is under way when it returns.
  void Run(int file, const std::vector<Transfer>& transfers, bool writes, std::vector<bool>& done) {
    int64_t end = context_ == 0 ? 0 : transfers.size();
    for (int64_t sent = 0, ended = 0; ended < end;) {
      iocb requests[kDepth];
      iocb* pointers[kDepth];
      const int64_t more = std::min({end - sent, kDepth - (sent - ended), kDepth / 4});
      for (int64_t i = 0; i < more; ++i) {
        iocb& request = *(pointers[i] = &requests[i]) = {};
        request.aio_data = sent + i;
        request.aio_lio_opcode = writes ? IOCB_CMD_PWRITE : IOCB_CMD_PREAD;
        request.aio_fildes = file;
        request.aio_buf = reinterpret_cast<uintptr_t>(transfers[sent + i].memory);
        request.aio_nbytes = transfers[sent + i].bytes;
        request.aio_offset = transfers[sent + i].offset;
      }
      if (more > 0) {
        const int64_t taken = syscall(SYS_io_submit, context_, more, pointers);
        if (taken > 0) sent += taken;
        if (taken <= 0) end = sent;
        continue;
      }
      io_event events[kDepth];
      const int64_t least = std::min(sent - ended, kDepth / 4);
      const int64_t count = syscall(SYS_io_getevents, context_, least, kDepth, events, nullptr);
      if (count < 0 && errno != EINTR) {
        syscall(SYS_io_destroy, std::exchange(context_, 0));  // It waits for the rest.
        return;
      }
      for (int64_t i = 0; i < count; ++i, ++ended) {
        done[events[i].data] = events[i].res == transfers[events[i].data].bytes;
      }
    }
  }

 private:
  struct Idle {
    pid_t owner = 0;
    std::vector<aio_context_t> contexts;
  };

  aio_context_t context_ = 0;
};

}  // namespace

ScratchFile::Descriptor::~Descriptor() {
  if (number >= 0) close(number);
}

ScratchFile::ScratchFile(const std::string& folder, const std::string& name, int64_t bytes)
    : path_(Text(folder, "/mxrec-", name, "-XXXXXX")), owner_(getpid()) {
  MakeFolders(folder);
  file_.number = mkostemp(&path_[0], O_CLOEXEC);
  if (const int error = errno; file_.number < 0) {
    Fail(error == ENOSPC || error == EDQUOT ? Code::kResourceExhausted : Code::kInvalidArgument,
         "cannot make a file in its ssd_data_path, ", folder, ": ", Reason(error));
  }
  unlink(path_.c_str());

  bytes += -bytes & (SectorBuffer::kMostSector - 1);
  const auto refuse = [&](const std::string& why) {
    Fail(Code::kResourceExhausted, "its rows on the disk need ", bytes, " bytes in ", folder,
         ", but ", why, "; lower ssd_vocabulary_size, or choose another ssd_data_path");
  };
  // Asked first, since a reservation that fails fills the disk for a moment.
  if (struct statvfs disk; fstatvfs(file_.number, &disk) == 0 && disk.f_blocks > 0) {
    const uint64_t free = uint64_t{disk.f_bavail} * disk.f_frsize;
    if (uint64_t(bytes) > free) refuse(Text("only ", free, " are free"));
  }
  int error;
  while ((error = posix_fallocate(file_.number, 0, bytes)) == EINTR) continue;
  if (error != 0) refuse(Text("reserving them for ", path_, " failed: ", Reason(error)));
  BypassCache();
}

// Writes find the least sector that the disk takes. Reads of unwritten space never reach it.
void ScratchFile::BypassCache() {
  if (fcntl(file_.number, F_SETFL, O_DIRECT) != 0) return;
  const SectorBuffer zeros(SectorBuffer::kMostSector);
  std::fill_n(zeros.data(), SectorBuffer::kMostSector, 0);
  for (sector_ = kLeastSector; sector_ <= SectorBuffer::kMostSector; sector_ *= 2) {
    if (pwrite(file_.number, zeros.data(), sector_, 0) == sector_) return;
  }
  sector_ = kLeastSector;
  fcntl(file_.number, F_SETFL, 0);
}

void ScratchFile::Run(const std::vector<Transfer>& transfers, bool writes) const {
  if (transfers.empty()) return;
  if (getpid() != owner_) {
    Fail(Code::kFailedPrecondition, "its scratch file ", path_,
         " belongs to the process from which this one was forked");
  }
  const WaitScope waiting;
  std::vector<bool> done(transfers.size());
  if (transfers.size() > 1) Queue().Run(file_.number, transfers, writes, done);
  for (size_t i = 0; i < transfers.size(); ++i) {
    if (!done[i]) RunOne(transfers[i], writes);
  }
}

void ScratchFile::RunOne(Transfer rest, bool writes) const {
  while (rest.bytes > 0) {
    const int64_t moved = writes ? pwrite(file_.number, rest.memory, rest.bytes, rest.offset)
                                 : pread(file_.number, rest.memory, rest.bytes, rest.offset);
    const int error = moved < 0 ? errno : 0;
    if (error == EINTR) continue;
    if (moved <= 0) {
      Fail(error == ENOSPC || error == EDQUOT ? Code::kResourceExhausted : Code::kDataLoss,
           "cannot ", writes ? "write" : "read", " its scratch file ", path_, " at byte ",
           rest.offset, ": ", error == 0 ? "it has been cut short" : Reason(error));
    }
    rest = {rest.offset + moved, rest.bytes - moved, rest.memory + moved};
  }
}

}  // namespace mxrec
