// How the waves share a tile of queries when each multiplies alone, and where they keep it.
#pragma once

#include "pipelines/key_stream.h"
#include "tile/paired.h"

namespace flash_ck {

template <class Config>
struct ForwardTiles {
  using T = typename Config::Element;
  using Product = Mma<typename Config::Factor, Config::kBlockSize>;
  using ValueProduct = MmaOver<typename Config::Factor, Config::kBlockSize, Config::kKeys>;

  static constexpr int kThreads = Config::kWaves * kWaveSize;
  // Where the sums would not fit a wave's registers, several make the same scores, and take part of the columns each.
  static constexpr int kSharers = Config::kWavesPerQuery, kWaveRows = Config::kQueries * kSharers / Config::kWaves;
  static constexpr int kDepth = KeyStream<Config>::kDepth, kWidth = KeyStream<Config>::kWidth;

  using Scores = Fragment<Config::kBlockSize, kWaveRows, Config::kKeys>;
  using Weights = Operands<ValueProduct, kWaveRows, Config::kKeys>;
  using Sums = Fragment<Config::kBlockSize, kWaveRows, kWidth / kSharers>;
  using QueryTile = SharedTile<Product, Config::kQueries, kDepth>;
  using QueryRoom = If<!Config::kQueriesInRegisters && !Config::kOneBuffer, QueryTile>;

  static DEVICE int first_row() { return u32(wave_index()) / kSharers * kWaveRows; }
  static DEVICE int first_column() { return u32(wave_index()) % kSharers * Sums::kColumns; }

  // Gives the wave's row operands. A copy into the `room` ends with the first of the keys'.
  template <class Rows>
  static DEVICE auto load_queries(const View& q, const ForwardWork<Config>& work, const Rows& rows, QueryRoom& room) {
    auto row = [&q, &rows](int r) { return rows.query_row(q, r); };
    if constexpr (Config::kQueriesInRegisters) {
      If<Config::kWidensLate, PairedOperands<Product, T, kWaveRows, kDepth>, Operands<Product, kWaveRows, kDepth>>
          queries;
      queries.template load<Config::kHeadDim>(row);
      return queries;
    } else if constexpr (Config::kOneBuffer) {
      return GlobalRows<Product, Config::kHeadDim, decltype(row)>{row};
    } else {
      TileCopy<QueryTile, T, Config::kHeadDim, kThreads, Config::kAsync> copy;
      copy.fetch(room, [&](int i, u32 bytes) { return advanced(Rows::query_row_of(q, work, i), bytes); });
      copy.commit(room);
      return room.rows(first_row());
    }
  }
};

}  // namespace flash_ck
