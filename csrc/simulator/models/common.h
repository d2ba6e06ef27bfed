// Models of the instructions that both vendors have. Included after the target's constants.
#pragma once

#include "arch/base.h"

namespace flash_ck {
namespace sim {

template <class T>
constexpr Format kFormat = kSame<T, f16>    ? Format::kF16
                           : kSame<T, bf16> ? Format::kBf16
                           : kSame<T, e4m3> ? Format::kE4m3
                                            : Format::kE4m3fnuz;

// Reads the elements of type T that are packed in some registers.
template <class T>
struct Decoder {
  const float* values = values_of(kFormat<T>);
  float operator()(const void* packed, int i) const { return values[static_cast<const T*>(packed)[i].bits]; }
};

// The tensor cores ignore a float's last 13 bits.
template <>
struct Decoder<tf32> {
  float operator()(const void* packed, int i) const {
    return bit_cast<float>(static_cast<const u32*>(packed)[i] & 0xffffe000);
  }
};

inline void copy(void* destination, const void* source, unsigned long bytes) {
  __builtin_memcpy(destination, source, bytes);
}

inline void check_aligned(const void* address, unsigned long alignment) {
  if (reinterpret_cast<unsigned long>(address) % alignment) fail("a misaligned access to global memory");
}

inline float flush(float x) { return __builtin_fabsf(x) < 0x1p-126f ? 0 * x : x; }

}  // namespace sim

inline int thread_index() { return sim::self().thread; }
inline int block_index() { return sim::self().block; }
inline int block_count() { return sim::self().blocks; }

inline void block_sync() { sim::barrier(0, 0, true); }
inline void wave_sync() {
  sim::collective(nullptr, [](void* const*, int) {});
}
inline u64 ballot(bool condition) {
  u64 votes = condition;
  sim::across_wave(votes, [](u64* const* lane, int lanes) {
    u64 all = 0;
    for (int l = 0; l < lanes; ++l) all |= *lane[l] << l;
    for (int l = 0; l < lanes; ++l) *lane[l] = all;
  });
  return votes;
}
inline bool wave_any(bool condition) { return ballot(condition) != 0; }
inline int count_bits(u64 x) { return __builtin_popcountll(x); }
inline int from_lane(int x, int source) {
  struct Read {
    int x, source;
  } read{x, source};
  sim::across_wave(read, [](Read* const* lane, int lanes) {
    const int x = lane[lane[0]->source]->x;
    for (int l = 0; l < lanes; ++l) {
      if (lane[l]->source != lane[0]->source) sim::fail("the lanes of a wave read different lanes");
      lane[l]->x = x;
    }
  });
  return read.x;
}
inline int wave_uniform(int x) { return from_lane(x, 0); }
template <int kMask>
u32 shuffle_xor(u32 x) {
  static_assert(kMask < kWaveSize);
  u32 sent_and_received[2] = {x};
  sim::across_wave(sent_and_received, [](u32(*const* lane)[2], int lanes) {
    for (int l = 0; l < lanes; ++l) (*lane[l])[1] = (*lane[l ^ kMask])[0];
  });
  return sent_and_received[1];
}
inline void schedule_fence() {}
inline int opaque(int x) { return x; }

inline float fused(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float max_number(float a, float b) { return a != a || b > a ? b : a; }
inline float magnitude(float x) { return __builtin_fabsf(x); }
inline float fast_exp2(float x) { return sim::flush(__builtin_exp2f(x)); }
inline float fast_log2(float x) { return __builtin_log2f(sim::flush(x)); }
inline float fast_reciprocal(float x) { return sim::flush(1 / sim::flush(x)); }
inline float fast_sqrt(float x) { return __builtin_sqrtf(sim::flush(x)); }
inline float floor_of(float x) { return __builtin_floorf(x); }

template <u32 kSelector>
u32 permute_bytes(u32 low, u32 high) {
  const u64 bytes = u64(high) << 32 | low;
  u32 result = 0;
  for (int i = 0; i < 4; ++i) result |= u32(bytes >> 8 * (kSelector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

inline float widen_f16(u16 bits) { return sim::values_of(sim::Format::kF16)[bits]; }
template <class T>
u32 pack(float low, float high) {
  return sim::round_to(sim::kFormat<T>, low) | sim::round_to(sim::kFormat<T>, high) << 16;
}
template <class T, bool kHigh>
u32 widen_native_fp8(u32 word) {
  return pack<T>(sim::Decoder<NativeFp8>()(&word, 2 * kHigh), sim::Decoder<NativeFp8>()(&word, 2 * kHigh + 1));
}
// NVIDIA's conversion saturates, and AMD's gives NaN; the model takes the less forgiving.
inline u32 pack_fp8(float a, float b, float c, float d) {
  auto round = [](float x) { return sim::round_to(sim::kFormat<NativeFp8>, x); };
  return round(a) | round(b) << 8 | round(c) << 16 | round(d) << 24;
}

inline void atomic_add(float* sum, float x) { *sum += x; }
inline int atomic_increment(int* counter) { return (*counter)++; }
// Blocks run one after another, so a flag that is polled twice will never change: the scheduler reports the deadlock.
inline void back_off() {}
inline int load_acquire(const int* flag) {
  sim::yield();
  return *flag;
}
inline void store_release(int* flag, int value) {
  *flag = value;
  sim::note_progress();
}

}  // namespace flash_ck
