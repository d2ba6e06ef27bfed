// The shared memory of Hopper's JVP, and the producer that fills it.
#pragma once

#include "pipelines/hopper/key_pieces.h"

namespace flash_ck {

template <class Config>
struct JvpBuffers {
  using Work = ForwardWork<Config>;
  using T = typename Config::Element;
  static constexpr int kKeys = Config::kKeys, kStages = Config::kStages, kWidth = round_up(Config::kValueDim, 16);

  // Each tile is followed by its tangent, if it has one, and they share their barriers.
  SwizzledTile<T, Config::kQueries, Config::kHeadDim> queries[1 + Config::kQueryTangent];
  SwizzledTile<T, kKeys, Config::kHeadDim> keys[kStages][1 + Config::kKeyTangent];
  SwizzledTile<T, kKeys, kWidth> values[kStages][1 + Config::kValueTangent];
  Channel<1> query_channel;
  Channel<kStages> key_channel, value_channel;
  WorkQueue<Work> queue;

  DEVICE void init(int consumer_waves) {
    query_channel.init(consumer_waves);
    key_channel.init(consumer_waves);
    value_channel.init(consumer_waves);
    queue.init(consumer_waves + 1);
  }

  DEVICE void load(const HopperParams& params) {
    u32 query_count = 0, count = 0;
    queue.for_each([&](const Work& work) {
      const Range steps = wave_uniform(work.walk.steps);
      const int asks_at = min(steps.begin + kStages, steps.end - 1);
      if (steps.empty()) {
        if (lane_index() == 0) queue.ask_for_more();
        return;
      }
      KeyPieces<Config> pieces(params, work, steps);
      const Span& span = work.sequence.queries;
      NO_UNROLL
      for (int step = steps.end - 1; step >= steps.begin; --step, ++count) {
        if (step == asks_at && lane_index() == 0) queue.ask_for_more();
        const auto [entry, token] = pieces.find(step);
        const u32 stage = key_channel.stage(count);
        load(keys[stage], key_channel.reserve(count), params.k, params.dk, work.kv_head, token, entry);
        if (step == steps.end - 1)
          load(queries, query_channel.reserve(query_count++), params.q, params.dq, work.head,
               span.first + work.first_query, span.entry);
        load(values[stage], value_channel.reserve(count), params.v, params.dv, work.kv_head, token, entry);
      }
    });
  }

 private:
  template <class Tile, int kCount>
  static DEVICE void load(Tile (&tiles)[kCount], Barrier& full, const TensorMap& primal, const TensorMap& tangent,
                          int head, int token, int entry) {
    if (lane_index() != 0) return;
    full.arrive_expecting(sizeof(tiles));
    UNROLL
    for (int i = 0; i < kCount; ++i) tiles[i].load(i == 0 ? primal : tangent, full, head, token, entry);
  }
};

}  // namespace flash_ck
