#include "ops/tf_api.h"

#include <dlfcn.h>

#include "core/base/error.h"

namespace mxrec {
namespace {

// Where the C API lives, from the newest releases to 1.15.
constexpr const char* kLibraries[] = {"libtensorflow_framework.so.2", "libtensorflow_cc.so.2",
                                      "_pywrap_tensorflow_internal.so"};

void* RequireTfFunction(const char* name) {
  void* function = FindTfFunction(name);
  if (function == nullptr) {
    Fail(Code::kFailedPrecondition, "the loaded TensorFlow lacks the C function ", name);
  }
  return function;
}

}  // namespace

void* FindTfFunction(const char* name) {
  for (const char* library : kLibraries) {
    void* handle = dlopen(library, RTLD_NOW | RTLD_NOLOAD);
    if (handle == nullptr) continue;
    void* function = dlsym(handle, name);
    dlclose(handle);
    if (function != nullptr) return function;
  }
  return nullptr;
}

const TfApi& Tf() {
#define MXREC_FIND(result, name, parameters) \
  reinterpret_cast<decltype(TfApi::name)>(RequireTfFunction(#name)),
  static const TfApi api = {MXREC_TF_FUNCTIONS(MXREC_FIND)};
#undef MXREC_FIND
  return api;
}

}  // namespace mxrec
