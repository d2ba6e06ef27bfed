// Stores new keys and values in a cache, and rotates the keys and the queries. A wave takes one row.
#pragma once

#include "attention/sequence.h"
#include "tile/convert.h"
#include "tile/wave.h"

namespace flash_ck {

template <class Config>
struct Append {
  using Params = AppendParams;
  using Shared = None;
  using T = typename Config::Element;
  using Stored = typename Config::CacheElement;
  using Angle = typename Config::Angle;
  static constexpr int kThreads = kHelperThreads, kOccupancy = 1;
  static constexpr int kRotated = Config::kRotaryDim;

  struct Row {
    int batch, head, token;
  };

  static DEVICE Row find_row(u32 index, u32 heads, u32 tokens) {
    return {int(index / heads / tokens), int(index % heads), int(index / heads % tokens)};
  }

  static DEVICE float rotate(const Params& params, const T* row, i64 stride, int column, i64 position) {
    const int pair = Config::kInterleaved ? column / 2 : column % (kRotated / 2);
    const bool second = Config::kInterleaved ? column % 2 : column >= kRotated / 2;
    const int distance = Config::kInterleaved ? 1 : kRotated / 2;
    auto table = [&](const View& view) {
      return to_float(
          locate<const Angle>(view, 0, 0, clamp<i64>(position, 0, params.rotary_positions - 1))[pair * view.column]);
    };
    const float own = to_float(row[column * stride]),
                other = to_float(row[(second ? column - distance : column + distance) * stride]);
    return fused(own, table(params.rotary_cos), (second ? other : -other) * table(params.rotary_sin));
  }

  template <int kColumns, bool kRotates, class To>
  static DEVICE void copy(const Params& params, const View& from, Row row, To* to, i64 to_stride, i64 position,
                          float descale) {
    const T* source = locate<const T>(from, row.batch, row.head, row.token);
    To held[ceil_div(kColumns, kWaveSize)];
    UNROLL
    for (int i = 0; i * kWaveSize < kColumns; ++i) {
      const int column = min(i * kWaveSize + lane_index(), kColumns - 1);
      const T x = source[column * from.column];
      if constexpr (kSame<To, T>)
        held[i] = x;
      else
        held[i] = from_float<To>(to_float(x) / descale);
      if constexpr (kRotates) {
        if (column < kRotated)
          held[i] = from_float<To>(rotate(params, source, from.column, column, position) / descale);
      }
    }
    UNROLL
    for (int i = 0; i * kWaveSize < kColumns; ++i) {
      const int column = i * kWaveSize + lane_index();
      if (column < kColumns) to[column * to_stride] = held[i];
    }
  }

  // A token that has no slot, or whose entry or page does not exist, is dropped.
  template <int kColumns, bool kRotates>
  static DEVICE void append(const Params& params, const View& from, const View& cache, const View& descale, Row row) {
    const i64 position = i64(params.keys.used[row.batch]) + row.token;
    if (position < 0 || position >= params.keys.tokens) return;
    PageSlot where{params.cache.entries ? params.cache.entries[row.batch] : row.batch, u32(position)};
    if (params.cache.block_table.data) where = find_page(params.cache, row.batch, position);
    if (u32(where.page) >= u32(params.cache.entry_count)) return;
    const bool quantises = !kSame<Stored, T> && descale.data;
    copy<kColumns, kRotates>(params, from, row, locate<Stored>(cache, where.page, row.head, where.slot), cache.column,
                             position, quantises ? *locate<const float>(descale, row.batch, row.head) : 1);
  }

  static DEVICE void run(const Params& params, Shared&) {
    const u32 index = block_index() * (kThreads / kWaveSize) + wave_index();
    const u32 new_rows = params.batch * params.new_keys * params.kv_heads;
    if (index < new_rows) {
      append<Config::kHeadDim, (kRotated > 0)>(params, params.k, params.k_cache, params.k_descale,
                                               find_row(index, params.kv_heads, params.new_keys));
    } else if (index < 2 * new_rows) {
      append<Config::kValueDim, false>(params, params.v, params.v_cache, params.v_descale,
                                       find_row(index - new_rows, params.kv_heads, params.new_keys));
    } else if constexpr (kRotated > 0) {
      if (index - 2 * new_rows >= u32(params.batch * params.queries * params.heads)) return;
      const Row row = find_row(index - 2 * new_rows, params.heads, params.queries);
      copy<Config::kHeadDim, true>(params, params.q, row, locate<T>(params.rotated_q, row.batch, row.head, row.token),
                                   params.rotated_q.column,
                                   i64(params.keys.used[row.batch]) + params.queries_advance * row.token, 1);
    }
  }
};

}  // namespace flash_ck
