// A copy of long fp8 rows into a 16-bit tile, in the two steps of tile/copy.h.
#pragma once

#include "tile/copy.h"

namespace flash_ck {

// To a row. Their 64 bytes become one line of the tile, and two neighbouring rows fill the banks.
constexpr int kWideningLanes = 4;

// With kScaled, they are DeepSeek V3.2's: 512 fp8 values, an fp32 scale for each 128, and 64 columns that are not
// narrow.
template <class T, class Source, int kRows, int kColumns, int kThreads, bool kScaled>
class WideningCopy {
  static constexpr int kLanes = kWideningLanes, kLaneBytes = sizeof(Words<4>), kRunBytes = kLanes * kLaneBytes;
  static constexpr int kNarrow = kScaled ? 512 : kColumns, kScaleGroup = 128;
  static constexpr int kNarrowRuns = kNarrow / kRunBytes, kPlainRuns = (kColumns - kNarrow) * sizeof(T) / kRunBytes;
  using Scales = Vector<float, 4>;
  using Lines = Deal<kRows, kLanes, kThreads, kLanes>;
  static_assert(kColumns % kRunBytes == 0 && Lines::kCellPasses == 1);

 public:
  static constexpr bool kStaged = true;

  template <class Tile, class Rows>
  DEVICE void fetch(Tile&, Rows rows) {
    Lines::for_each([&](int pass, int row, int lane) {
      Held& held = held_[pass];
      UNROLL
      for (int i = 0; i < kNarrowRuns + kPlainRuns; ++i) {
        const u32 bytes = i * kRunBytes + (i < kNarrowRuns ? 0 : sizeof(Scales)) + lane * kLaneBytes;
        held.runs[i] = *reinterpret_cast<const Words<4>*>(rows(row, bytes));
      }
      if constexpr (kScaled) held.scales = *reinterpret_cast<const Scales*>(rows(row, kNarrow));
    });
  }

  template <class Tile>
  DEVICE void commit(Tile& tile) const {
    Lines::for_each([&](int pass, int row, int lane) {
      const Held& held = held_[pass];
      UNROLL
      for (int i = 0; i < kNarrowRuns; ++i) {
        UNROLL
        for (int half = 0; half < 2; ++half)
          tile.write_cell(row, i * kRunBytes + lane * kLaneBytes + half * 8, widen(held, i, half));
      }
      UNROLL
      for (int i = 0; i < kPlainRuns; ++i)
        tile.write_cell(row, kNarrow + (i * kLanes + lane) * 8, held.runs[kNarrowRuns + i]);
    });
  }

 private:
  struct Held {
    Words<4> runs[kNarrowRuns + kPlainRuns];
    Scales scales;
  };

  static DEVICE Words<4> widen(const Held& held, int run, int half) {
    Words<4> cell = widen_fp8<If<kScaled, f16, T>, Source>(held.runs[run][2 * half], held.runs[run][2 * half + 1]);
    if constexpr (kScaled) {
      const float scale = held.scales[run * kRunBytes / kScaleGroup];
      UNROLL
      for (int i = 0; i < 4; ++i) cell[i] = pack<T>(widen_f16(cell[i]) * scale, widen_f16(cell[i] >> 16) * scale);
    }
    return cell;
  }

  Held held_[Lines::kPasses];
};

}  // namespace flash_ck
