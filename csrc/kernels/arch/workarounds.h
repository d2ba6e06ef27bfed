// For faults of one target's compiler. They leave the others' code as it is.
#pragma once

#include "arch/arch.h"

namespace flash_ck {

// For a wave's value that is all that an `else` makes. LLVM 22's structurizer hoists such a value, and if two ways lead
// into the `else`, one of them gets the other branch's. tests/kernels/hoists.py finds where it does.
DEVICE int unhoisted(int x) {
#if defined(__HIP__)
  return opaque(x);
#else
  return x;
#endif
}

}  // namespace flash_ck
