// The ops that tell a shard what it cannot see by itself, so that it can warn: see notices.cc.
#include "ops/handles.h"

namespace mxrec {
namespace {

void NoteJobStep(Context& context, Shard& shard) {
  const int64_t lookups = context.Scalar<int64_t>(2, "lookups");
  Require(lookups >= 0, "lookups must not be negative, got ", lookups);
  shard.WarnIfLeftBehind(context.Scalar<int64_t>(1, "the global step"), lookups);
}

void NoteSizes(Context& context, Shard& shard) { shard.WarnIfSkewed(context.Input<int64_t>(1)); }

[[maybe_unused]] const bool kRegistered[] = {
    RegisterOp({"MxrecNoteJobStep", {kHandle, "step: int64", "lookups: int64"}, {}},
               Kernel<BesidePlanner<NoteJobStep>>),
    RegisterOp({"MxrecNoteSizes", {kHandle, "sizes: int64"}, {}}, Kernel<BesidePlanner<NoteSizes>>),
};

}  // namespace
}  // namespace mxrec
