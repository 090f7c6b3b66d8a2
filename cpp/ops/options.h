// A shard's options, from the inputs of MxrecCreate.
#pragma once

#include "core/table/options.h"
#include "ops/kernel.h"

namespace mxrec {

struct CreateInputs {
  ShardOptions options;
  std::string store;  // "host", "device" or "cached".
};

// The first input has a line for each option. `name=word` gives a word; `name:int` and `name:float`
// take the next number of the second and of the third input. Throws if an option comes twice, or
// one that has no default is missing.
CreateInputs ReadCreateInputs(Context& context);

}  // namespace mxrec
