// Models of the instructions of CDNA and RDNA, from the layouts of AMD's matrix instruction calculator.
#pragma once

#include "arch/amd/target.h"
#include "common.h"

namespace flash_ck {

template <int kPriority>
void set_priority() {}
template <class Value>
void pin(const Value&) {}

inline void async_copy(void* wave_destination, const void* source) {
  void* const destination = static_cast<char*>(wave_destination) + thread_index() % kWaveSize * kAsyncCopyBytes;
  if (!kCdna3 && !kCdna4) sim::fail("this target cannot load straight into LDS");
  sim::check_shared(destination, kAsyncCopyBytes, kAsyncCopyBytes);
  sim::poison(destination, kAsyncCopyBytes);
  sim::defer(sim::Queue::kCopies, [=] { sim::copy(destination, source, kAsyncCopyBytes); });
}
inline void async_commit() {}
template <int kPending>
void async_wait() {
  sim::commit(sim::Queue::kCopies);
  sim::drain(sim::Queue::kCopies, kPending);
}

namespace sim {

// LDS serves an access in phases of as many lanes as fill its banks once; a bank that is asked for several words in one
// phase takes a cycle for each. But for RDNA4, the phases of a 128-bit read are runs of four lanes that lie apart.
inline int phase_of(int lane, int bytes, Access access) {
  if (access == Access::kWrite) return lane * max(bytes, 4) / 128;
  if (bytes == 8) return lane / 32;
  if (kRdna4) return lane / 8;
  constexpr int kCdna3Phases[8] = {0, 1, 2, 3, 1, 0, 3, 2}, kCdna4Phases[8] = {0, 1, 1, 0, 1, 0, 0, 1};
  return kCdna4 ? lane / 32 * 2 + kCdna4Phases[lane / 4 % 8] : lane / 32 * 4 + kCdna3Phases[lane / 4 % 8];
}

// Whole waves must take part.
template <int kBytes, Access kAccess>
void count_conflicts(const void* address) {
  if (!counts_banks()) return;
  u32 word = (static_cast<const char*>(address) - self().shared) / 4;
  across_wave(word, [](u32* const* lane, int lanes) {
    constexpr int kBanks = kCdna4 && kAccess == Access::kRead ? 64 : 32;
    int asked[8][kBanks] = {}, phases = 0, cycles = 0;
    for (int l = 0; l < lanes; ++l) {
      const int phase = phase_of(l, kBytes, kAccess);
      bool same_word = false;
      for (int other = 0; other < l; ++other)
        same_word |= *lane[other] == *lane[l] && phase_of(other, kBytes, kAccess) == phase;
      for (int i = 0; i < ceil_div(kBytes, 4) && !same_word; ++i) ++asked[phase][(*lane[l] + i) % kBanks];
    }
    for (const auto& phase : asked) {
      int most = 0;
      for (const int words : phase) most = max(most, words);
      phases += most > 0;
      cycles += most;
    }
    count_lds(kAccess, phases, cycles);
  });
}

// The depth of element e of an operand in lane l, and the row of register r of a result.
template <int kSize, int kElements>
int operand_depth(int l, int e) {
  return kRdna3 ? e : kRdna4 ? 8 * (e / 4) + 4 * (l / 16) + e % 4 : kElements * (l / kSize) + e;
}
template <int kSize>
int result_row(int l, int r) {
  return kRdna3        ? 2 * r + l / 16
         : kRdna4      ? 8 * (l / 16) + r
         : kSize == 32 ? 8 * (r / 4) + 4 * (l / 32) + r % 4
                       : 4 * (l / 16) + r;
}

}  // namespace sim

template <class Value>
void write_shared(void* destination, const Value& value) {
  sim::check_shared(destination, sizeof(Value), sizeof(Value));
  sim::count_conflicts<sizeof(Value), sim::Access::kWrite>(destination);
  sim::copy(destination, &value, sizeof(Value));
}

template <int kWords>
Words<kWords> read_lds(const void* source) {
  sim::check_shared(source, 4 * kWords, 16);
  for (int i = 0; i < kWords; i += 4) sim::count_conflicts<16, sim::Access::kRead>(static_cast<const u32*>(source) + i);
  return *static_cast<const Words<kWords>*>(source);
}

inline Words<2> read_lds_transposed(const void* source) {
  struct Registers {
    const u16* source;
    u16 elements[4];
  } own{static_cast<const u16*>(source), {}};
  sim::check_shared(source, 8, 8);
  sim::count_conflicts<8, sim::Access::kRead>(source);
  sim::across_wave(own, [](Registers* const* lane, int lanes) {
    for (int l = 0; l < lanes; ++l) {
      for (int n = 0; n < 4; ++n) lane[l]->elements[n] = lane[(l & ~15) + (l >> 2 & 3) + 4 * n]->source[l & 3];
    }
  });
  return bit_cast<Words<2>>(own.elements);
}

template <class T, int kWords, int kSums>
Vector<float, kSums> matrix_product(Words<kWords> a, Words<kWords> b, Vector<float, kSums> d) {
  static_assert(kWords == (kRdna3                                 ? 8
                           : kRdna4 || (kCdna4 && sizeof(T) == 2) ? 4
                                                                  : 2) &&
                (sizeof(T) == 2 || kSame<T, NativeFp8>));
  struct Registers {
    Words<kWords> a, b;
    Vector<float, kSums> d;
  } own{a, b, d};
  sim::across_wave(own, [](Registers* const* lane, int lanes) {
    constexpr int kSize = kSums == 16 ? 32 : 16, kElements = kWords * 4 / sizeof(T);
    constexpr int kDepth = kRdna ? 16 : kElements * kWaveSize / kSize;
    // Terms join the sum a group at a time, whatever the block's size. The groups of CDNA2 and CDNA3 are as
    // microsoft/MMA-Sim found them; those of CDNA4 are a guess.
    constexpr int kGroup = kRdna || sizeof(T) == 1 ? 16 : kCdna3 || kCdna4 ? 8 : 4;
    const sim::Decoder<T> decode;
    float a[kDepth / kGroup][kSize * kGroup], b[kDepth * kSize], d[kSize * kSize];
    for (int l = 0; l < lanes; ++l) {
      if (kRdna3 && l >= 16 && __builtin_memcmp(lane[l], lane[l - 16], 2 * sizeof(Words<kWords>)))
        sim::fail("the halves of a wave gave WMMA different operands");
      for (int e = 0; e < kElements; ++e) {
        const int depth = sim::operand_depth<kSize, kElements>(l, e);
        a[depth / kGroup][l % kSize * kGroup + depth % kGroup] = decode(&lane[l]->a, e);
        b[depth * kSize + l % kSize] = decode(&lane[l]->b, e);
      }
      for (int r = 0; r < kSums; ++r) d[sim::result_row<kSize>(l, r) * kSize + l % kSize] = lane[l]->d[r];
    }
    for (int g = 0; g < kDepth / kGroup; ++g) sim::multiply(kSize, kSize, kGroup, a[g], b + g * kGroup * kSize, d);
    for (int l = 0; l < lanes; ++l) {
      for (int r = 0; r < kSums; ++r) lane[l]->d[r] = d[sim::result_row<kSize>(l, r) * kSize + l % kSize];
    }
  });
  return own.d;
}

// A chain of fused multiply-adds.
inline Vector<float, 4> matrix_product(float a, float b, Vector<float, 4> d) {
  if (kRdna) sim::fail("this target has no fp32 matrix instruction");
  struct Registers {
    float a, b;
    Vector<float, 4> d;
  } own{a, b, d};
  sim::across_wave(own, [](Registers* const* lane, int lanes) {
    for (int l = 0; l < lanes; ++l) {
      for (int r = 0; r < 4; ++r) {
        float& sum = lane[l]->d[r];
        for (int depth = 0; depth < 4; ++depth)
          sum += double(lane[16 * depth + sim::result_row<16>(l, r)]->a) * lane[16 * depth + l % 16]->b;
      }
    }
  });
  return own.d;
}

}  // namespace flash_ck
