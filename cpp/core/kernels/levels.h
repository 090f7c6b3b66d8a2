// The SIMD levels. Each has a file that says what a vector is there and then compiles level.inc
// for that target. Headers come in here, before the target is raised, so that no inline function
// which the levels share is compiled with instructions that the machine may lack.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <iterator>
#include <type_traits>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "core/base/cpu.h"
#include "core/base/hash.h"
#include "core/kernels/bfloat16.h"
#include "core/kernels/kernels.h"

#define MXREC_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define MXREC_BEGIN_TARGET(isa) \
  MXREC_PRAGMA(clang attribute push(__attribute__((target(isa))), apply_to = function))
#define MXREC_END_TARGET MXREC_PRAGMA(clang attribute pop)
#else
#define MXREC_BEGIN_TARGET(isa) MXREC_PRAGMA(GCC push_options) MXREC_PRAGMA(GCC target(isa))
#define MXREC_END_TARGET MXREC_PRAGMA(GCC pop_options)
#endif

namespace mxrec {

using Lanes4 = float __attribute__((vector_size(16)));
using Lanes8 = float __attribute__((vector_size(32)));
using Lanes16 = float __attribute__((vector_size(64)));

namespace portable {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}

}  // namespace mxrec
