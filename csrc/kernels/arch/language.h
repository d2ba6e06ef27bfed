// The dialect of the compiler: qualifiers, vectors and a kernel's entry point.
#pragma once

#define UNROLL _Pragma("unroll")
#define PRAGMA(words) _Pragma(#words)
#define UNROLL_BY(count) PRAGMA(unroll count)
#define NO_UNROLL UNROLL_BY(1)

#if defined(__HIP__)

#define DEVICE __attribute__((device, always_inline)) inline
#define DEVICE_NO_INLINE __attribute__((device, noinline))
#define DEVICE_VARIABLE __attribute__((device))

// Keeps rare code out of a hot loop's way. A macro, since clang would drop the hint before it inlined a function.
#define rarely(condition) __builtin_expect(condition, false)

template <class T, int kSize>
using Vector = T __attribute__((ext_vector_type(kSize)));

DEVICE void pdl_wait() {}
DEVICE void pdl_trigger() {}
DEVICE void prefetch_to_l2(const void*) {}

#define FLASH_CK_KERNEL(name, Kernel)                                                                \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(Kernel::kThreads, Kernel::kThreads), \
                            amdgpu_waves_per_eu(Kernel::kOccupancy))) void                           \
  name(const Kernel::Params params) {                                                                \
    __attribute__((shared)) Kernel::Shared shared;                                                   \
    Kernel::run(params, shared);                                                                     \
  }

#else

#define DEVICE __device__ __forceinline__
#define DEVICE_NO_INLINE __device__ __attribute__((noinline))
#define DEVICE_VARIABLE __device__

DEVICE constexpr bool rarely(bool condition) { return __builtin_expect(condition, false); }

template <class T, int kSize>
struct alignas(sizeof(T) * kSize < 16 ? sizeof(T) * kSize : 16) Vector {
  T elements[kSize];
  DEVICE T& operator[](int i) { return elements[i]; }
  DEVICE const T& operator[](int i) const { return elements[i]; }
};

// PDL: from sm_90 on, a kernel starts while the one before it still runs, which hides the time that a launch takes.
// One that overlaps that kernel has its last block wait for it, so that the next can still count on both.
DEVICE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
DEVICE void pdl_trigger() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}
template <class Kernel>
constexpr bool kTriggersLate = requires { Kernel::kTriggersLate; };

// All writes go through the L2, so this is safe before the wait, even of what the last kernel has yet to write.
DEVICE void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }
template <class Kernel>
DEVICE void warm_up(const typename Kernel::Params& params) {
  if constexpr (requires { Kernel::warm_up(params); }) Kernel::warm_up(params);
}

// Shared memory past 48 KiB must be asked for at launch, so the host reads its size from the binary.
#define FLASH_CK_KERNEL(name, Kernel)                                                                  \
  extern "C" {                                                                                         \
  __device__ unsigned flash_ck_shared_bytes = sizeof(Kernel::Shared);                                  \
  }                                                                                                    \
  extern "C" __global__ __launch_bounds__(                                                             \
      Kernel::kThreads, Kernel::kOccupancy) void name(const __grid_constant__ Kernel::Params params) { \
    extern __shared__ __align__(1024) char shared[];                                                   \
    warm_up<Kernel>(params);                                                                           \
    if (!flash_ck::overlaps_last_launch(params)) pdl_wait();                                           \
    if (!kTriggersLate<Kernel>) pdl_trigger();                                                         \
    Kernel::run(params, *reinterpret_cast<Kernel::Shared*>(shared));                                   \
    if (flash_ck::overlaps_last_launch(params) && blockIdx.x == gridDim.x - 1) pdl_wait();             \
  }

#endif
