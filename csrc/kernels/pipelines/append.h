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
  using Query = typename Config::QueryElement;
  using Stored = typename Config::CacheElement;
  using Angle = typename Config::Angle;
  static constexpr int kThreads = kHelperThreads, kOccupancy = 1;
  static constexpr int kRotated = Config::kRotaryDim;
  static constexpr bool kBySlots = kPresent<typename Config::Slot>;

  // A row of q, k or v: where it lies there, and that it is token `step` of a `sequence`, or of none if that is -1.
  struct Row {
    int entry, head, token;
    int sequence;
    i64 step;
  };

  static DEVICE Row find_row(u32 index, u32 heads, u32 tokens, const int* offsets, int batch) {
    const int entry = index / heads / tokens, head = index % heads, token = index / heads % tokens;
    if (!offsets) return {entry, head, token, entry, token};
    int first = 0;
    for (int end = batch; end - first > 1;) {
      const int middle = first + (end - first) / 2;
      (offsets[middle] <= token ? first : end) = middle;
    }
    const bool live = batch > 0 && offsets[first] <= token && token < offsets[first + 1];
    return {entry, head, token, live ? first : -1, i64(token) - offsets[first]};
  }

  static DEVICE i64 rotary_start(const Params& params, int sequence) {
    return (params.rotary_starts ? params.rotary_starts : params.keys.used)[sequence];
  }

  template <class From>
  static DEVICE float rotate(const Params& params, const From* row, i64 stride, int column, i64 position) {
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

  template <int kColumns, bool kRotates, class From, class To>
  static DEVICE void copy(const Params& params, const View& from, Row row, To* to, i64 to_stride, i64 position,
                          float descale) {
    const From* source = locate<const From>(from, row.entry, row.head, row.token);
    To held[ceil_div(kColumns, kWaveSize)];
    UNROLL
    for (int i = 0; i * kWaveSize < kColumns; ++i) {
      const int column = min(i * kWaveSize + lane_index(), kColumns - 1);
      const From x = source[column * from.column];
      if constexpr (kSame<To, From>)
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

  // Its page is -1 if it has none.
  static DEVICE PageSlot find_slot(const Params& params, Row row) {
    if constexpr (kBySlots) {
      const i64 slot = *locate<const typename Config::Slot>(params.slots, 0, 0, row.token);
      if (slot < 0 || slot >= i64(params.cache.entry_count) * params.cache.page_size) return {-1};
      return {int(slot / params.cache.page_size), u32(slot % params.cache.page_size)};
    } else {
      if (row.sequence < 0) return {-1};
      const i64 position = params.keys.used[row.sequence] + row.step;
      if (position < 0 || position >= params.keys.tokens) return {-1};
      if (params.cache.block_table.data) return find_page(params.cache, row.sequence, position);
      return {params.cache.entries ? params.cache.entries[row.sequence] : row.sequence, u32(position)};
    }
  }

  // A token that has no slot, or whose entry or page does not exist, is dropped.
  template <int kColumns, bool kRotates>
  static DEVICE void append(const Params& params, const View& from, const View& cache, const View& descale, u32 index) {
    const Row row = find_row(index, params.kv_heads, params.new_keys, params.new_offsets, params.batch);
    const PageSlot where = find_slot(params, row);
    if (u32(where.page) >= u32(params.cache.entry_count)) return;
    const bool quantises = !kSame<Stored, T> && descale.data;
    copy<kColumns, kRotates, T>(params, from, row, locate<Stored>(cache, where.page, row.head, where.slot),
                                cache.column, kRotates ? rotary_start(params, row.sequence) + row.step : 0,
                                quantises ? *locate<const float>(descale, row.sequence, row.head) : 1);
  }

  static DEVICE void rotate_query(const Params& params, u32 index) {
    if (index >= u32((params.query_offsets ? 1 : params.batch) * params.queries * params.heads)) return;
    const Row row = find_row(index, params.heads, params.queries, params.query_offsets, params.batch);
    const i64 position = row.sequence < 0 ? 0 : rotary_start(params, row.sequence) + params.queries_advance * row.step;
    copy<Config::kHeadDim, true, Query>(params, params.q, row,
                                        locate<Query>(params.rotated_q, row.entry, row.head, row.token),
                                        params.rotated_q.column, position, 1);
  }

  static DEVICE void write_end(const Params& params, i64 sequence) {
    if (sequence >= params.batch) return;
    const i64 added = i64(params.new_offsets[sequence + 1]) - params.new_offsets[sequence];
    params.ends[sequence] = clamp<i64>(params.keys.used[sequence] + added, 0, params.keys.tokens);
  }

  static DEVICE void run(const Params& params, Shared&) {
    if (params.ends) write_end(params, i64(block_index()) * kThreads + thread_index());
    const u32 index = block_index() * (kThreads / kWaveSize) + wave_index();
    const u32 key_rows = (params.new_offsets ? 1 : params.batch) * params.new_keys * params.kv_heads;
    const u32 new_rows = Config::kValueDim > 0 ? 2 * key_rows : key_rows;
    if (index < key_rows) {
      append<Config::kHeadDim, (kRotated > 0)>(params, params.k, params.k_cache, params.k_descale, index);
    } else if (index < new_rows) {
      if constexpr (Config::kValueDim > 0)
        append<Config::kValueDim, false>(params, params.v, params.v_cache, params.v_descale, index - key_rows);
    } else if constexpr (kRotated > 0) {
      rotate_query(params, index - new_rows);
    }
  }
};

}  // namespace flash_ck
