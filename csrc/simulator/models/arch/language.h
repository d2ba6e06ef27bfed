// The host compiler's dialect. Each header under models/ stands in for the one of the same name under kernels/.
#pragma once

#include "runtime.h"

#define UNROLL
#define UNROLL_BY(count)
#define NO_UNROLL
#define DEVICE inline
#define DEVICE_NO_INLINE __attribute__((noinline))
#define DEVICE_VARIABLE
#define rarely(condition) (condition)

template <class T, int kSize>
struct alignas(sizeof(T) * kSize < 16 ? sizeof(T) * kSize : 16) Vector {
  T elements[kSize];
  T& operator[](int i) { return elements[i]; }
  const T& operator[](int i) const { return elements[i]; }
};

inline void pdl_wait() {}
inline void pdl_trigger() {}
inline void prefetch_to_l2(const void*) {}

#define FLASH_CK_KERNEL(name, Kernel)                                                                                  \
  extern "C" __attribute__((visibility("default"))) const char* flash_ck_simulate(const void* params, unsigned blocks, \
                                                                                  unsigned threads) {                  \
    if (threads != Kernel::kThreads) return "launched with the wrong number of threads";                               \
    auto run = [](const void* params, void* shared) {                                                                  \
      Kernel::run(*static_cast<const Kernel::Params*>(params), *static_cast<Kernel::Shared*>(shared));                 \
    };                                                                                                                 \
    Kernel::Params aligned;                                                                                            \
    __builtin_memcpy(&aligned, params, sizeof aligned);                                                                \
    return flash_ck::sim::launch({blocks, threads, flash_ck::kWaveSize, sizeof(Kernel::Shared)}, run, &aligned);       \
  }
