// Models of the instructions of sm_80, from the fragment layouts in the PTX manual.
#pragma once

#include "arch/nvidia/target.h"
#include "common.h"

namespace flash_ck {

inline void signal_profiler() {}
inline float fast_tanh(float x) { return __builtin_tanhf(x); }

// A tie goes to even from sm_90 on, and before that away from zero.
inline u32 round_to_tf32(float x) {
  const u32 bits = bit_cast<u32>(x), half = __CUDA_ARCH__ >= 900 ? 0xfff + (bits >> 13 & 1) : 0x1000;
  return (x != x ? 0x7fffffff : bits + half) & 0xffffe000;
}

inline u32 shared_address(const void* pointer) { return static_cast<const char*>(pointer) - sim::self().shared; }
inline const void* shared_pointer(u32 address) { return sim::self().shared + address; }

inline void async_copy(void* destination, const void* source, bool zeros = false) {
  sim::check_shared(destination, 16, 16);
  sim::check_aligned(source, 16);
  sim::poison(destination, 16);
  sim::defer(sim::Queue::kCopies, [=] {
    *static_cast<Words<4>*>(destination) = zeros ? Words<4>{} : *static_cast<const Words<4>*>(source);
  });
}
inline void async_commit() { sim::commit(sim::Queue::kCopies); }
template <int kPending>
void async_wait() {
  sim::drain(sim::Queue::kCopies, kPending);
}

inline u32 load_word(const void* source) {
  sim::check_shared(source, 4, 4);
  return *static_cast<const u32*>(source);
}

template <bool kTransposed>
Words<4> load_matrices(const void* row) {
  struct Registers {
    const u16* row;
    u16 halves[4][2];
  } own{static_cast<const u16*>(row), {}};
  sim::check_shared(row, 16, 16);
  sim::note_ordinary(row, sim::Access::kRead);
  sim::across_wave(own, [](Registers* const* lane, int) {
    for (int l = 0; l < 32; ++l) {
      for (int i = 0; i < 8; ++i) {
        const int matrix = i / 2, down = l / 4, across = l % 4 * 2 + i % 2;
        lane[l]->halves[matrix][i % 2] =
            kTransposed ? lane[8 * matrix + across]->row[down] : lane[8 * matrix + down]->row[across];
      }
    }
  });
  return bit_cast<Words<4>>(own.halves);
}

namespace sim {

// The 16 rows of an A operand, 32 bytes deep, from the four registers of each lane.
template <class T, class Lane>
void decode_rows(float* a, Lane registers_of) {
  constexpr int kPerWord = 4 / sizeof(T), kDepth = 8 * kPerWord;
  const Decoder<T> decode;
  for (int l = 0; l < 32; ++l) {
    for (int i = 0; i < 4 * kPerWord; ++i) {
      const int word = i / kPerWord;
      a[(l / 4 + word % 2 * 8) * kDepth + (word / 2 * 4 + l % 4) * kPerWord + i % kPerWord] =
          decode(registers_of(l), i);
    }
  }
}

// Where register i of lane l lies in a result that is `width` wide.
inline int result_index(int l, int i, int width) {
  return (l / 4 + i / 2 % 2 * 8) * width + i / 4 * 8 + l % 4 * 2 + i % 2;
}

// Adds a (16 x 32 bytes) b to the sums, of which `registers_of(l)` are lane l's.
template <class T, int kWidth, class Lane>
void accumulate(const float* a, const float* b, Lane registers_of) {
  float d[16 * kWidth];
  for (int l = 0; l < 32; ++l) {
    for (int i = 0; i < kWidth / 2; ++i) d[result_index(l, i, kWidth)] = registers_of(l)[i];
  }
  (sizeof(T) == 1   ? multiply_short
   : sizeof(T) == 4 ? multiply_truncating
                    : multiply)(16, kWidth, 32 / sizeof(T), a, b, d);
  for (int l = 0; l < 32; ++l) {
    for (int i = 0; i < kWidth / 2; ++i) registers_of(l)[i] = d[result_index(l, i, kWidth)];
  }
}

}  // namespace sim

template <class T>
void mma_sync(float* d, const Words<4>& a, u32 b0, u32 b1) {
  struct Registers {
    float* d;
    const Words<4>* a;
    u32 b[2];
  } own{d, &a, {b0, b1}};
  sim::across_wave(own, [](Registers* const* lane, int) {
    constexpr int kPerWord = 4 / sizeof(T), kDepth = 8 * kPerWord;
    const sim::Decoder<T> decode;
    float a[16 * kDepth], b[kDepth * 8];
    sim::decode_rows<T>(a, [&](int l) { return lane[l]->a; });
    for (int l = 0; l < 32; ++l) {
      for (int i = 0; i < 2 * kPerWord; ++i)
        b[((i / kPerWord * 4 + l % 4) * kPerWord + i % kPerWord) * 8 + l / 4] = decode(lane[l]->b, i);
    }
    sim::accumulate<T, 8>(a, b, [&](int l) { return lane[l]->d; });
  });
}

template <int kCount>
void atomic_add(float* sums, Vector<float, kCount> x) {
  sim::check_aligned(sums, sizeof x);
  for (int i = 0; i < kCount; ++i) sums[i] += x[i];
}
inline u32 atomic_cycle(u32* counter, u32 last) {
  const u32 old = *counter;
  *counter = old >= last ? 0 : old + 1;
  return old;
}

}  // namespace flash_ck
