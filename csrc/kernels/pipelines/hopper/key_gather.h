// Keys that TMA cannot bring: those that a query chose, those of small pages, and those that are to be widened.
// A warpgroup copies them row by row. Their leading columns are the values.
#pragma once

#include "attention/forward_work.h"
#include "pipelines/hopper/roles.h"
#include "tile/widening_copy.h"

namespace flash_ck {

template <class Config>
class KeyGather {
  using Work = ForwardWork<Config>;
  using T = typename Config::Element;
  using Stored = typename Config::CacheElement;
  using Widening = WideningCopy<T, Stored, Config::kKeys, Config::kHeadDim, kGroupThreads, Config::kScaledRows>;
  static constexpr bool kWidens = !kSame<Stored, T>;
  static constexpr int kLanes = kWidens ? kWideningLanes : 8;  // to a row
  static constexpr int kPassRows = kGroupThreads / kLanes, kPasses = Config::kKeys / kPassRows;

 public:
  // A tile that is to be widened waits in the registers, which makes them one more stage.
  template <class Tile, int kStages>
  static DEVICE void run(const AttentionParams& params, const Work& work, Tile (&stages)[kStages],
                         Channel<kStages>& channel, u32& count) {
    const Range steps = wave_uniform(work.walk.steps);
    KeyGather gather(params, work);
    gather.look_up(steps.end - 1);
    NO_UNROLL
    for (int step = steps.end - 1; step >= steps.begin; --step, ++count) {
      Tile& tile = stages[channel.stage(count)];
      gather.locate();
      if constexpr (kWidens) {
        Widening copy;
        copy.fetch(tile, [&](int row, u32 bytes) { return gather.source(row / kPassRows, bytes); });
        gather.look_up(step - 1);
        channel.reserve(count);
        copy.commit(tile);
      } else {
        gather.look_up(step - 1);
        channel.reserve(count);
        gather.copy(tile);
      }
      proxy_fence();
      wave_sync();
      channel.publish(count);
    }
  }

 private:
  using Rows = TokenRows<Stored, Config::kPaged>;
  struct Row {
    const Stored *value, *key;
  };

  DEVICE KeyGather(const AttentionParams& params, const Work& work)
      : params_(params), work_(work), walker_(params.lists, work.walk) {}

  static DEVICE int row(int pass) { return pass * kPassRows + u32(thread_index()) % kGroupThreads / kLanes; }

  DEVICE void look_up(int step) {
    const int first = walker_.take(step).tile * Config::kKeys;
    UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      keys_[pass] = first + row(pass);
      if constexpr (Config::kIndexed) keys_[pass] = work_.chosen.entry(keys_[pass]);
    }
  }

  DEVICE void locate() {
    const Range live = work_.wanted_keys();
    auto find = [&](const View& view, int key) {
      return row_or_zeros(Rows(view, work_.sequence.keys, work_.kv_head, live, params_.cache)(key), live.contains(key));
    };
    UNROLL
    for (int pass = 0; pass < kPasses; ++pass)
      rows_[pass] = {find(params_.v, keys_[pass]), find(params_.k, keys_[pass])};
  }

  DEVICE const Stored* source(int pass, u32 bytes) const {
    Row row = rows_[0];
    UNROLL
    for (int i = 1; i < kPasses; ++i) row = pass == i ? rows_[i] : row;
    // The two parts are whole runs of the row's lanes.
    constexpr u32 kValueBytes = Config::kValueDim * sizeof(Stored);
    return Config::kScaledRows || bytes < kValueBytes ? advanced(row.value, bytes)
                                                      : advanced(row.key, bytes - kValueBytes);
  }

  template <class Tile>
  DEVICE void copy(Tile& tile) const {
    const u32 lane_column = u32(thread_index()) % kLanes * 8;
    UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const bool skipped = rows_[pass].value == row_or_zeros<Stored>(nullptr, false);
      UNROLL
      for (int panel = 0; panel < Tile::kPanels; ++panel) {
        const u32 column = panel * Tile::kPanelColumns + lane_column;
        async_copy(tile.at(row(pass), column), source(pass, column * sizeof(T)), skipped);
      }
    }
    async_commit();
    async_wait<0>();
  }

  const AttentionParams& params_;
  const Work& work_;
  Walker<Config::kListed> walker_;
  int keys_[kPasses];
  Row rows_[kPasses];
};

}  // namespace flash_ck
