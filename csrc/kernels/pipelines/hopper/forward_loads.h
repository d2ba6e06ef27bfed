// The shared memory of Hopper's forward pass, and the producer that fills it.
#pragma once

#include "pipelines/hopper/key_pieces.h"

namespace flash_ck {

template <class Config>
struct ForwardBuffers {
  using Work = ForwardWork<Config>;
  using T = typename Config::Element;
  static constexpr int kKeys = Config::kKeys, kStages = Config::kStages, kWidth = round_up(Config::kValueDim, 16);
  // An fp8 wgmma keeps 14 bits of its sums, which lose 5% over 4k keys. So two waves widen each tile of values, and
  // only the scores are an fp8 product.
  static constexpr int kWideningWaves = sizeof(T) == 1 ? 2 : 0;
  using Weight = If<(kWideningWaves > 0), f16, T>;

  // Wide heads have room for a second stage of queries only if an item's output leaves through its own.
  static constexpr bool kReusesQueries = Config::kStagesOutput && Config::kQueryStages > 1 &&
                                         max(Config::kHeadDim, kWidth) > 64;

  using QueryTile = SwizzledTile<T, Config::kQueries, Config::kHeadDim>;
  using OutputTile = SwizzledTile<typename Config::Output, Config::kQueries, kWidth>;
  union QueryStage {
    QueryTile queries;
    If<kReusesQueries, OutputTile> output;
  };
  using KeyTile = SwizzledTile<T, kKeys, Config::kHeadDim>;
  using ValueTile = SwizzledTile<T, kKeys, kWidth>;
  using WideTile = SwizzledTile<Weight, kKeys, kWidth>;

  QueryStage query_stages[Config::kQueryStages];
  KeyTile keys[kStages];
  ValueTile values[kStages];
  If<(kWideningWaves > 0), WideTile[kStages]> wide_values;
  If<Config::kStagesOutput && !kReusesQueries, OutputTile> output;
  Channel<Config::kQueryStages> query_channel;
  Channel<kStages> key_channel, value_channel, wide_channel;
  WorkQueue<Work> queue;

  DEVICE void init(const HopperParams& params, int consumer_waves) {
    prefetch(params.q), prefetch(params.k), prefetch(params.v);
    if constexpr (Config::kStagesOutput) prefetch(params.out);
    query_channel.init(consumer_waves);
    key_channel.init(consumer_waves);
    value_channel.init(kWideningWaves ? kWideningWaves : consumer_waves);
    if constexpr (kWideningWaves > 0) wide_channel.init(consumer_waves, kWideningWaves);
    queue.init(consumer_waves + 1 + kWideningWaves);
  }

  // Keys run one tile ahead of values, as their products do. The optimistic loop takes those two at once, so they
  // share a stage and its barriers.
  DEVICE void load(const HopperParams& params) {
    u32 query_count = 0, count = 0;
    queue.for_each([&](const Work& work) {
      const Range steps = wave_uniform(work.walk.steps);
      // Drawing and finding an item take about as long as 256 keys do.
      const int asks_at = min(steps.begin + 256 / kKeys + kStages, steps.end);
      if (asks_at == steps.end && lane_index() == 0) queue.ask_for_more();
      if (steps.empty()) return;
      KeyPieces<Config> pieces(params, work, steps);
      auto piece = pieces.find(steps.end - 1), next = pieces.find(steps.end - 2);
      pieces.load(keys, key_channel, params.k, piece, count);
      count += Config::kOptimistic;
      load_queries(params, work, query_stage(query_count).queries, query_channel.reserve(query_count));
      ++query_count;
      NO_UNROLL
      for (int step = steps.end - 1; step >= steps.begin; --step, ++count) {
        if (step == asks_at && lane_index() == 0) queue.ask_for_more();
        const auto after_next = pieces.find(step - 2);  // early, since a page's number is a load away
        if constexpr (Config::kOptimistic) {
          Barrier& full = key_channel.reserve(count);
          if (elected()) full.arrive_expecting((step > steps.begin) * sizeof(KeyTile) + sizeof(ValueTile));
          if (step > steps.begin) pieces.load(keys[key_channel.stage(count)], full, params.k, next);
          pieces.load(values[key_channel.stage(count)], full, params.v, piece);
        } else {
          if (step > steps.begin) pieces.load(keys, key_channel, params.k, next, count + 1);
          pieces.load(values, value_channel, params.v, piece, count);
        }
        piece = next;
        next = after_next;
      }
    });
  }

  DEVICE void widen_values(int wave) {
    u32 count = 0;
    queue.for_each([&](const Work& work) {
      const Range steps = wave_uniform(work.walk.steps), live = wave_uniform(work.live_keys_by_step());
      NO_UNROLL
      for (int step = steps.end - 1; step >= steps.begin; --step, ++count) {
        value_channel.wait(count);
        wide_channel.reserve(count);
        widen(values[value_channel.stage(count)], wide_values[wide_channel.stage(count)], live - step * kKeys, wave);
        proxy_fence();
        wave_sync();
        wide_channel.publish(count);
        value_channel.release(count);
      }
    });
  }

  DEVICE QueryStage& query_stage(u32 count) { return query_stages[query_channel.stage(count)]; }
  static DEVICE Range keys_of(int step) { return {step * kKeys, (step + 1) * kKeys}; }

 private:
  // Dead rows become zeros. A lane keeps one place in every eight rows of a panel, and so one swizzle; the lanes that
  // read together take rows four apart, which lie in different banks.
  static DEVICE void widen(ValueTile& source, WideTile& wide, Range live, int wave) {
    constexpr int kCells = kKeys / 8 * WideTile::kPanels;
    constexpr int kBatch = 5;  // reads wait long behind the products, so as many go together as the registers hold
    const int lane_row = wave * 2 + lane_index() / 16 + lane_index() / 8 % 2 * 4, lane_column = lane_index() % 8 * 8;
    auto first_row = [](int i) { return i % (kKeys / 8) * 8; };
    auto cell = [&](auto& tile, int i) {
      return tile.at(lane_row, i / (kKeys / 8) * WideTile::kPanelColumns + lane_column) +
             first_row(i) * tile.kPanelColumns;
    };
    UNROLL
    for (int first = 0; first < kCells; first += kBatch) {
      Words<2> held[kBatch];
      UNROLL
      for (int i = first; i < min(first + kBatch, kCells); ++i) held[i - first] = load_shared(cell(source, i));
      UNROLL
      for (int i = first; i < min(first + kBatch, kCells); ++i)
        store_shared(cell(wide, i), widen_fp8<Weight, T>(held[i - first][0], held[i - first][1]));
    }
    if (rarely(!live.contains(Range{0, kKeys}))) {
      NO_UNROLL
      for (int i = 0; i < kCells; ++i) {
        if (!live.contains(first_row(i) + lane_row)) store_shared(cell(wide, i), Words<4>{});
      }
    }
  }
};

}  // namespace flash_ck
