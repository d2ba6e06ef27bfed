// Selects the architecture. Each one gives:
//   instructions   thin wrappers, which the simulator replaces with its models
//   Layout<size>   where a lane's elements lie in a size x size accumulator block
//   Mma<T, size>   the product into one such block, and how its operands are made
//
// An fp32 product is a sum of several. A kMirrored one adds them in the order that suits operands which have changed
// sides, as q and k do between the passes.
#pragma once

#if defined(__CUDA_ARCH__)
#include "arch/nvidia/mma.h"
#else
#include "arch/amd/mma.h"
#endif
