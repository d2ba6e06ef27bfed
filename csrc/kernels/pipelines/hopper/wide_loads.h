// The shared memory of Hopper's forward pass on wide heads, and the producers that fill it.
#pragma once

#include "pipelines/hopper/key_gather.h"
#include "pipelines/hopper/key_pieces.h"

namespace flash_ck {

template <class Config>
struct WideBuffers {
  using Work = ForwardWork<Config>;
  using T = typename Config::Element;
  static constexpr int kKeys = Config::kKeys, kStages = Config::kStages, kWidth = round_up(Config::kValueDim, 16);
  static constexpr bool kOneTile = Config::kSharedValues;
  static constexpr int kConsumerWaves = 2 * kGroupWaves;
  static_assert(Config::kQueries == kGroupRows && (kOneTile || !Config::kGathers));

  using KeyTile = SwizzledTile<T, kKeys, Config::kHeadDim>;

  SwizzledTile<T, kGroupRows, Config::kHeadDim> queries;
  KeyTile keys[kStages];
  If<!kOneTile, SwizzledTile<T, kKeys, kWidth>[kStages]> own_values;
  // What the leading warpgroup tells the other: a tile's weights, and what to multiply each row of the sums by first.
  SwizzledTile<T, kGroupRows, kKeys> weights;
  float factors[kGroupRows];
  Channel<1> query_channel, weight_channel;
  Channel<kStages> key_channel, own_value_channel;
  WorkQueue<Work> queue;

  DEVICE auto& values(u32 stage) {
    if constexpr (kOneTile)
      return keys[stage];
    else
      return own_values[stage];
  }
  DEVICE Channel<kStages>& value_channel() { return kOneTile ? key_channel : own_value_channel; }

  DEVICE void init() {
    query_channel.init(kGroupWaves);
    weight_channel.init(kGroupWaves, kGroupWaves);
    if constexpr (!kOneTile) key_channel.init(kGroupWaves);
    value_channel().init(kConsumerWaves, Config::kGathers ? kGroupWaves : 1);
    queue.init(kConsumerWaves + 1 + (Config::kGathers ? kGroupWaves : 0));
  }

  DEVICE void load(const HopperParams& params) {
    u32 query_count = 0, count = 0;
    queue.for_each([&](const Work& work) {
      const Range steps = wave_uniform(work.walk.steps);
      auto take_queries = [&] { load_queries(params, work, queries, query_channel.reserve(query_count++)); };
      if constexpr (Config::kGathers) {
        if (!steps.empty()) take_queries();
      } else {
        KeyPieces<Config> pieces(params, work, steps);
        auto piece = pieces.find(steps.end - 1);
        NO_UNROLL
        for (int step = steps.end - 1; step >= steps.begin; --step, ++count) {
          const auto next = pieces.find(step - 1);  // early, since a page's number is a load away
          pieces.template load<kOneTile ? Config::kValueDim / KeyTile::kPanelColumns : 0>(keys, key_channel, params.k,
                                                                                          piece, count);
          if (step == steps.end - 1) take_queries();
          if constexpr (!kOneTile) pieces.load(own_values, own_value_channel, params.v, piece, count);
          piece = next;
        }
        if (lane_index() == 0) queue.ask_for_more();
      }
    });
  }

  DEVICE void gather(const AttentionParams& params) {
    u32 count = 0;
    queue.for_each([&](const Work& work) {
      KeyGather<Config>::run(params, work, keys, key_channel, count);
      if (thread_index() % kGroupThreads == 0) queue.ask_for_more();
    });
  }
};

}  // namespace flash_ck
