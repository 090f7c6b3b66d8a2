// Calls the MPI library that mpi4py has loaded. So the build needs no MPI, one binary serves every
// library, and no exchange takes Python's lock.
#include <dlfcn.h>

#include "core/base/error.h"
#include "exchange/transport.h"

namespace mxrec {
namespace {

// Larger than any library's MPI_Status. Only the library reads it.
struct MpiStatus {
  int64_t opaque[16];
};

template <class Signature>
class MpiFunction;

template <class... Parameters>
class MpiFunction<int(Parameters...)> {
 public:
  MpiFunction(const std::string& library, const char* name) : name_(name) {
    if (void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_NOLOAD)) {
      function_ = reinterpret_cast<int (*)(Parameters...)>(dlsym(handle, name));
      dlclose(handle);
    }
    if (function_ == nullptr) {
      Fail(Code::kFailedPrecondition, "the MPI library behind ", library, " lacks ", name,
           "; MPI 3.0 or later is needed");
    }
  }

  void operator()(Parameters... arguments) const {
    if (const int code = function_(arguments...)) {
      Fail(Code::kInternal, name_, " failed with MPI error ", code, "; a rank may have died");
    }
  }

 private:
  const char* name_;
  int (*function_)(Parameters...) = nullptr;
};

// A handle is an int in MPICH and its kin, and a pointer in Open MPI.
template <class Handle>
class MpiTransport final : public Transport {
 public:
  explicit MpiTransport(const MpiAbi& abi)
      : world_(abi.communicator),
        byte_(abi.byte_type),
        any_source_(abi.any_source),
        isend_(abi.library, "MPI_Isend"),
        irecv_(abi.library, "MPI_Irecv"),
        improbe_(abi.library, "MPI_Improbe"),
        get_count_(abi.library, "MPI_Get_count"),
        imrecv_(abi.library, "MPI_Imrecv"),
        test_(abi.library, "MPI_Test") {}

  Transfer Send(const char* data, int64_t bytes, int peer, int tag) override {
    Handle request;
    isend_(data, bytes, byte_, peer, tag, world_, &request);
    return request;
  }

  Transfer Receive(char* data, int64_t bytes, int peer, int tag) override {
    Handle request;
    irecv_(data, bytes, byte_, peer, tag, world_, &request);
    return request;
  }

  std::optional<Transfer> ReceiveAny(std::vector<char>& data, int tag) override {
    int found, bytes;
    Handle message, request;
    MpiStatus status;
    improbe_(any_source_, tag, world_, &found, &message, &status);
    if (!found) return std::nullopt;
    get_count_(&status, byte_, &bytes);
    data.resize(bytes);
    imrecv_(data.data(), bytes, byte_, &message, &request);
    return request;
  }

  bool Done(Transfer& transfer) override {
    Handle request = transfer;
    int done;
    MpiStatus status;
    test_(&request, &done, &status);
    transfer = request;
    return done;
  }

 private:
  const Handle world_;
  const Handle byte_;
  const int any_source_;
  const MpiFunction<int(const void*, int, Handle, int, int, Handle, Handle*)> isend_;
  const MpiFunction<int(void*, int, Handle, int, int, Handle, Handle*)> irecv_;
  const MpiFunction<int(int, int, Handle, int*, Handle*, MpiStatus*)> improbe_;
  const MpiFunction<int(const MpiStatus*, Handle, int*)> get_count_;
  const MpiFunction<int(void*, int, Handle, Handle*, Handle*)> imrecv_;
  const MpiFunction<int(Handle*, int*, MpiStatus*)> test_;
};

}  // namespace

std::unique_ptr<Transport> MakeMpiTransport(const MpiAbi& abi) {
  if (abi.handle_bytes == 4) return std::make_unique<MpiTransport<uint32_t>>(abi);
  Require(abi.handle_bytes == 8, "MPI handles must have 4 or 8 bytes, got ", abi.handle_bytes);
  return std::make_unique<MpiTransport<uint64_t>>(abi);
}

}  // namespace mxrec
