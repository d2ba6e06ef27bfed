// Instructions of CDNA and RDNA.
#pragma once

#include "arch/amd/target.h"

namespace flash_ck {

DEVICE int thread_index() { return __builtin_amdgcn_workitem_id_x(); }
DEVICE int block_index() { return __builtin_amdgcn_workgroup_id_x(); }
DEVICE int block_count() { return __builtin_amdgcn_grid_size_x() / __builtin_amdgcn_workgroup_size_x(); }

// Orders LDS alone. On RDNA a fence would also wait for the global loads that are meant to stay in flight.
DEVICE void block_sync() {
#if defined(__GFX9__)
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
#elif defined(__GFX11__)
  asm volatile("s_waitcnt lgkmcnt(0)\n s_barrier" ::: "memory");
#else
  asm volatile("s_wait_dscnt 0\n s_barrier_signal -1\n s_barrier_wait -1" ::: "memory");
#endif
}
DEVICE void wave_sync() { __builtin_amdgcn_wave_barrier(); }
DEVICE u64 ballot(bool condition) {
#if defined(__GFX9__)
  return __builtin_amdgcn_ballot_w64(condition);
#else
  return __builtin_amdgcn_ballot_w32(condition);
#endif
}
DEVICE bool wave_any(bool condition) { return ballot(condition) != 0; }
DEVICE int count_bits(u64 x) { return __builtin_popcountll(x); }
// The first lane's value, which the compiler then knows to be the same in every lane.
DEVICE int wave_uniform(int x) { return __builtin_amdgcn_readfirstlane(x); }
// That of a lane which all of them name alike.
DEVICE int from_lane(int x, int lane) { return __builtin_amdgcn_readlane(x, lane); }
template <int kMask>
DEVICE u32 shuffle_xor(u32 x) {
#if !defined(__GFX9__)
  if constexpr (kMask == 16) return __builtin_amdgcn_permlanex16(x, x, 0x76543210, 0xfedcba98, false, false);
#endif
  if constexpr (kMask < 32)
    return __builtin_amdgcn_ds_swizzle(x, kMask << 10 | 0x1f);
  else
    return __builtin_amdgcn_ds_bpermute((thread_index() % kWaveSize ^ kMask) * 4, x);
}
// Keeps the scheduler from moving instructions across this point. No kind is let through: given a mask that spares
// scalar instructions, hipRTC 6.3 moves s_barrier above accesses to LDS.
DEVICE void schedule_fence() { __builtin_amdgcn_sched_barrier(0); }
// Of the waves of a SIMD that could issue, the one of the highest priority does.
template <int kPriority>
DEVICE void set_priority() {
  __builtin_amdgcn_s_setprio(kPriority);
}
// Has a value computed by this point. A fence does not keep the compiler from sinking it into a later block.
template <class Value>
DEVICE void pin(const Value& x) {
  asm volatile("" ::"v"(x));
}
// A wave's value, whose origin the compiler forgets: it cannot then keep a register for each sum that uses it.
DEVICE int opaque(int x) {
  x = wave_uniform(x);  // free if the compiler knows that already; if it does not, the constraint would crash it
  asm volatile("" : "+s"(x));
  return x;
}

DEVICE float fused(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
DEVICE float max_number(float a, float b) { return __builtin_fmaxf(a, b); }
DEVICE float magnitude(float x) { return __builtin_fabsf(x); }
DEVICE float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
DEVICE float fast_log2(float x) { return __builtin_amdgcn_logf(x); }
DEVICE float fast_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }
DEVICE float fast_sqrt(float x) { return __builtin_amdgcn_sqrtf(x); }
DEVICE float floor_of(float x) { return __builtin_floorf(x); }

// Byte i of the result is the byte of {high, low} that hexadecimal digit i of the selector names.
template <u32 kSelector>
DEVICE u32 permute_bytes(u32 low, u32 high) {
  constexpr u32 kBytes =
      (kSelector & 7) | (kSelector >> 4 & 7) << 8 | (kSelector >> 8 & 7) << 16 | (kSelector >> 12) << 24;
  return __builtin_amdgcn_perm(high, low, kBytes);
}

DEVICE float widen_f16(u16 bits) { return bit_cast<_Float16>(bits); }
template <class T>
DEVICE u32 pack(float low, float high) {
  using Native = If<kSame<T, bf16>, __bf16, _Float16>;
  return bit_cast<u32>(Vector<Native, 2>{Native(low), Native(high)});
}

#if defined(__gfx942__) || defined(__gfx950__)
DEVICE u32 pack_fp8(float a, float b, float c, float d) {
  return __builtin_amdgcn_cvt_pk_fp8_f32(c, d, __builtin_amdgcn_cvt_pk_fp8_f32(a, b, 0, false), true);
}
// The low or the high two values of a word, as a pair of T.
template <class T, bool kHigh>
DEVICE u32 widen_native_fp8(u32 word) {
  const Vector<float, 2> x = __builtin_amdgcn_cvt_pk_f32_fp8(word, kHigh);
  if constexpr (kSame<T, f16>)
    return bit_cast<u32>(__builtin_amdgcn_cvt_pkrtz(x[0], x[1]));
  else
    return permute_bytes<0x7632>(bit_cast<u32, float>(x[0]), bit_cast<u32, float>(x[1]));
}
#else
DEVICE u32 pack_fp8(float a, float b, float c, float d);
template <class T, bool kHigh>
DEVICE u32 widen_native_fp8(u32 word);
#endif

template <class T>
using LdsPointer = __attribute__((address_space(3))) T*;

// Copies kAsyncCopyBytes a lane from global memory straight to LDS, side by side from the wave's destination on.
// It is assembly because the compiler would wait for its own builtin before every later read of LDS.
DEVICE void async_copy(void* destination, const void* source) {
  const u32 first = wave_uniform(u32(u64(destination)));  // the low half of a flat address is the one in LDS
#if defined(__gfx950__)
  asm volatile("s_nop 0\n global_load_lds_dwordx4 %1, off" ::"{m0}"(first), "v"(source) : "memory");
#elif defined(__gfx942__)
  asm volatile("s_nop 0\n global_load_lds_dword %1, off" ::"{m0}"(first), "v"(source) : "memory");
#endif
}
DEVICE void async_commit() {}
template <int kPending>
DEVICE void async_wait() {
  static_assert(kPending == 0, "vmcnt counts the compiler's own loads too");
  // The builtin, so that the compiler sees its own loads end here. It would otherwise wait for them again inside the
  // loop, and with them for the next tile.
  constexpr int kOnlyVmcnt = 0x0f70;
  __builtin_amdgcn_s_waitcnt(kOnlyVmcnt);
  asm volatile("" ::: "memory");
}

template <class Value>
DEVICE void write_shared(void* destination, const Value& value) {
  *static_cast<Value*>(destination) = value;
}

// From an address that is a multiple of 16 bytes.
template <int kWords>
DEVICE Words<kWords> read_lds(const void* source) {
  typedef Words<kWords> Aligned __attribute__((aligned(16)));
  return *static_cast<const Aligned*>(source);
}

// Each 16 lanes address a 4 x 16 matrix of 16-bit elements, four elements each, and receive a column each.
DEVICE Words<2> read_lds_transposed(const void* source) {
#if defined(__gfx950__)
  return bit_cast<Words<2>>(__builtin_amdgcn_ds_read_tr16_b64_v4i16(LdsPointer<Vector<short, 4>>(source)));
#else
  __builtin_trap();
#endif
}

// d += a b, by the widest matrix instruction for T. Operands of kWords words a lane; results of kSums floats a lane.
template <class T, int kWords, int kSums>
DEVICE Vector<float, kSums> matrix_product(Words<kWords> a, Words<kWords> b, Vector<float, kSums> d) {
  using Halves = Vector<_Float16, 2 * kWords>;
  using Shorts = Vector<short, 2 * kWords>;
#define FLASH_CK_MFMA(Operand, large, small)                                                          \
  if constexpr (kSums == 16)                                                                          \
    return __builtin_amdgcn_mfma_f32_##large(bit_cast<Operand>(a), bit_cast<Operand>(b), d, 0, 0, 0); \
  else                                                                                                \
    return __builtin_amdgcn_mfma_f32_##small(bit_cast<Operand>(a), bit_cast<Operand>(b), d, 0, 0, 0)
// The empty statement pins it. The compiler would sink a WMMA to its result's use, and keep the operands until then.
#define FLASH_CK_WMMA(Operand, name)                                                            \
  d = __builtin_amdgcn_wmma_f32_16x16x16_##name(bit_cast<Operand>(a), bit_cast<Operand>(b), d); \
  asm volatile("" : "+v"(d));                                                                   \
  return d

  if constexpr (kSame<T, f16>) {
#if defined(__gfx950__)
    FLASH_CK_MFMA(Halves, 32x32x16_f16, 16x16x32_f16);
#elif defined(__GFX9__)
    FLASH_CK_MFMA(Halves, 32x32x8f16, 16x16x16f16);
#elif defined(__GFX11__)
    FLASH_CK_WMMA(Halves, f16_w32);
#else
    FLASH_CK_WMMA(Halves, f16_w32_gfx12);
#endif
  } else if constexpr (kSame<T, bf16>) {
#if defined(__gfx950__)
    using Brains = Vector<__bf16, 2 * kWords>;
    FLASH_CK_MFMA(Brains, 32x32x16_bf16, 16x16x32_bf16);
#elif defined(__GFX9__)
    FLASH_CK_MFMA(Shorts, 32x32x8bf16_1k, 16x16x16bf16_1k);
#elif defined(__GFX11__)
    FLASH_CK_WMMA(Shorts, bf16_w32);
#else
    FLASH_CK_WMMA(Shorts, bf16_w32_gfx12);
#endif
  } else {
    static_assert(kSame<T, NativeFp8>);
    FLASH_CK_MFMA(long, 32x32x16_fp8_fp8, 16x16x32_fp8_fp8);
  }
#undef FLASH_CK_MFMA
#undef FLASH_CK_WMMA
}

// The same in fp32, 16 x 4 by 4 x 16, which only CDNA has.
DEVICE Vector<float, 4> matrix_product(float a, float b, Vector<float, 4> d) {
#if defined(__GFX9__)
  return __builtin_amdgcn_mfma_f32_16x16x4f32(a, b, d, 0, 0, 0);
#else
  __builtin_trap();
#endif
}

DEVICE void atomic_add(float* sum, float x) {
  // The workspaces are ordinary device memory, which lets the compiler use the hardware's addition and not a loop.
  using GlobalPointer = __attribute__((address_space(1))) float*;
  __scoped_atomic_fetch_add(GlobalPointer(sum), x, __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE);
}
DEVICE int atomic_increment(int* counter) {
  return __scoped_atomic_fetch_add(counter, 1, __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE);
}
DEVICE void back_off() { __builtin_amdgcn_s_sleep(16); }
DEVICE int load_acquire(const int* flag) {
  return __scoped_atomic_load_n(flag, __ATOMIC_ACQUIRE, __MEMORY_SCOPE_DEVICE);
}
DEVICE void store_release(int* flag, int value) {
  __scoped_atomic_store_n(flag, value, __ATOMIC_RELEASE, __MEMORY_SCOPE_DEVICE);
}

}  // namespace flash_ck
