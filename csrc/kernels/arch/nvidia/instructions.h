// Instructions of sm_80 and later.
#pragma once

#include "arch/nvidia/target.h"

namespace flash_ck {

DEVICE int thread_index() { return threadIdx.x; }
DEVICE int block_index() { return blockIdx.x; }
DEVICE int block_count() { return gridDim.x; }

DEVICE void block_sync() { __syncthreads(); }
DEVICE void wave_sync() { __syncwarp(); }
DEVICE bool wave_any(bool condition) { return __any_sync(~0u, condition); }
DEVICE u64 ballot(bool condition) { return __ballot_sync(~0u, condition); }
DEVICE int count_bits(u64 x) { return __popc(u32(x)) + __popc(x >> 32); }
// The first lane's value, which the compiler then knows to be the same in every lane.
DEVICE int wave_uniform(int x) { return __shfl_sync(~0u, x, 0); }
// That of a lane which all of them name alike. Unlike a shuffle's, a reduction's result is in a uniform register.
DEVICE int from_lane(int x, int lane) { return __reduce_or_sync(~0u, threadIdx.x % 32 == lane ? x : 0); }
template <int kMask>
DEVICE u32 shuffle_xor(u32 x) {
  return __shfl_xor_sync(~0u, x, kMask);
}
// Keeps the scheduler from moving instructions across this point. ptxas needs no such help.
DEVICE void schedule_fence() {}
// It changes nothing that a program can see, but ptxas moves no instruction across it.
DEVICE void signal_profiler() { asm volatile("pmevent 0;"); }
// The compiler can hoist nothing that is made of the result.
DEVICE int opaque(int x) {
  asm volatile("" : "+r"(x));
  return x;
}

DEVICE float fused(float a, float b, float c) { return __fmaf_rn(a, b, c); }
DEVICE float max_number(float a, float b) { return fmaxf(a, b); }
DEVICE float magnitude(float x) { return fabsf(x); }
DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE float fast_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE float fast_sqrt(float x) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE float floor_of(float x) { return floorf(x); }
DEVICE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// Byte i of the result is the byte of {high, low} that hexadecimal digit i of the selector names.
template <u32 kSelector>
DEVICE u32 permute_bytes(u32 low, u32 high) {
  return __byte_perm(low, high, kSelector);
}

DEVICE float widen_f16(u16 bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}
template <class T>
DEVICE u32 pack(float low, float high) {
  u32 pair;
  if constexpr (kSame<T, bf16>)
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
DEVICE u32 round_to_tf32(float x) {
  u32 bits;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
#endif
  return bits;
}
DEVICE u32 pack_fp8(float a, float b, float c, float d) {
  u32 word;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
      "  mov.b32 %0, {low, high}; }"
      : "=r"(word)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return word;
}
// The low or the high two values of a word, as a pair of T.
template <class T, bool kHigh>
DEVICE u32 widen_native_fp8(u32 word) {
  u32 pair;
  u16 halves[2];  // split by `mov`, which ptxas folds into the conversion, as it does not fold a shift
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(halves[kHigh]));
  if constexpr (kSame<T, f16>)
    return pair;
  else
    return permute_bytes<0x7632>(bit_cast<u32>(widen_f16(pair)), bit_cast<u32>(widen_f16(pair >> 16)));
}

DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }
DEVICE const void* shared_pointer(u32 address) { return __cvta_shared_to_generic(address); }

// Copies 16 bytes from global to shared memory, or zeros.
DEVICE void async_copy(void* destination, const void* source, bool zeros = false) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(destination)), "l"(source),
               "r"(zeros ? 0 : 16)
               : "memory");
}
DEVICE void async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// Waits for all of this lane's copies but those of its last `kPending` commits.
template <int kPending>
DEVICE void async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Through a pointer that was made from an address, the compiler would align each one anew, and not fold its offset.
DEVICE u32 load_word(const void* source) {
  u32 word;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(shared_address(source)) : "memory");
  return word;
}

// Four 8 x 8 matrices of 16-bit elements. Lane l addresses row l % 8 of matrix l / 8.
template <bool kTransposed>
DEVICE Words<4> load_matrices(const void* row) {
  Words<4> m;
  if constexpr (kTransposed)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(shared_address(row))
                 : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(shared_address(row))
                 : "memory");
  return m;
}

// d (16 x 8) += a (16 x 32 bytes) b (32 bytes x 8)
template <class T>
DEVICE void mma_sync(float* d, const Words<4>& a, u32 b0, u32 b1) {
#define FLASH_CK_MMA(shape, type)                                       \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type           \
      ".f32 "                                                           \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                  \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kSame<T, bf16>)
    FLASH_CK_MMA("m16n8k16", "bf16");
  else if constexpr (kSame<T, f16>)
    FLASH_CK_MMA("m16n8k16", "f16");
  else if constexpr (kSame<T, tf32>)
    FLASH_CK_MMA("m16n8k8", "tf32");
  else
    FLASH_CK_MMA("m16n8k32", "e4m3");
#undef FLASH_CK_MMA
}

DEVICE void atomic_add(float* sum, float x) { asm volatile("red.global.add.f32 [%0], %1;" ::"l"(sum), "f"(x)); }
DEVICE void atomic_add(float* sums, Vector<float, 2> x) {
  asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(sums), "f"(x[0]), "f"(x[1]));
}
DEVICE void atomic_add(float* sums, Vector<float, 4> x) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(sums), "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]));
}
DEVICE int atomic_increment(int* counter) { return atomicAdd(counter, 1); }
// Returns the counter and advances it, from `last` back to 0.
DEVICE u32 atomic_cycle(u32* counter, u32 last) { return atomicInc(counter, last); }
DEVICE void back_off() { asm volatile("nanosleep.u32 500;"); }
DEVICE int load_acquire(const int* flag) {
  int value;
  asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
  return value;
}
DEVICE void store_release(int* flag, int value) {
  asm volatile("st.release.gpu.global.b32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}

}  // namespace flash_ck
