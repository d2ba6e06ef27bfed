// The shared memory of Hopper's backward pass, and its producer.
#pragma once

#include "attention/backward_work.h"
#include "pipelines/hopper/roles.h"
#include "pipelines/workspace.h"

namespace flash_ck {

template <class Config>
struct BackwardBuffers {
  using Work = BackwardWork<Config>;
  using Step = typename Work::Step;
  using T = typename Config::Element;
  static constexpr int kQueries = Config::kQueries, kKeys = Config::kKeys, kStages = Config::kStages;
  static constexpr int kDepth = round_up(Config::kHeadDim, 16), kWidth = round_up(Config::kValueDim, 16);
  // One is being written, one read, and one lets the warpgroups drift a step apart.
  static constexpr int kDsStages = 3;
  static constexpr int kSemaphoreWaves = 2;
  static constexpr bool kOverlaps = !Config::kDeterministic;  // the kernels on either side of it
  // A pair of multiprocessors writes 32 bytes a clock, so dK and dV take about two steps to leave. They borrow so many
  // of the queries' stages after the item's last step, and TMA stores them while the next item runs.
  static constexpr int kGradientStages = kKeys / kQueries;
  // Wider heads lack the registers, and a deterministic pass the wave.
  static constexpr bool kMayStage =
      kSame<typename Config::Output, T> && max(kDepth, kWidth) <= 128 && !Config::kDeterministic;

  // An item needs its keys until its last product. Where there is room, the next one's are there by then.
  static constexpr int kKeyStages = max(kDepth, kWidth) <= 64 ? 2 : 1;

  SwizzledTile<T, kKeys, kDepth> keys[kKeyStages];
  SwizzledTile<T, kKeys, kWidth> values;
  SwizzledTile<T, kQueries, kDepth> queries[kStages];
  SwizzledTile<T, kQueries, kWidth> dout[kStages];
  // Not last: compute-sanitizer takes the addends' step to read twice the bytes that it does.
  Statistics<Config> stats[kStages];
  SwizzledTile<T, kKeys, kQueries> ds[kDsStages];
  Channel<kKeyStages> key_channel;
  Channel<1> value_channel;
  Channel<kStages> query_channel;
  Channel<kDsStages> ds_channel;
  WorkQueue<Work> queue;
  Channel<kSemaphoreWaves> semaphore_channel;
  Channel<kGradientStages> gradient_channel;
  u32 borrowed_stages[kGradientStages];

  DEVICE void init(const HopperParams& params, int consumer_waves) {
    prefetch(params.q), prefetch(params.dout), prefetch(params.k), prefetch(params.v);
    key_channel.init(consumer_waves);
    value_channel.init(consumer_waves);
    query_channel.init(consumer_waves);
    ds_channel.init(consumer_waves, kKeys / 16);
    queue.init(consumer_waves + 1 + (Config::kDeterministic ? kSemaphoreWaves : kMayStage));
    if constexpr (kMayStage) gradient_channel.init(1, consumer_waves / kGradientStages);
    if constexpr (Config::kDeterministic) semaphore_channel.init(consumer_waves);
  }

  // Without queries, nothing waits, and no kernel has cleared the tickets' counter.
  DEVICE void schedule(const AttentionParams& params) {
    if (!Config::kDeterministic || params.queries.tokens == 0)
      return queue.schedule(params, kOverlaps ? params.summed : Progress{});
    auto ticket = [&](u32) { return wave_uniform(lane_index() == 0 ? take_ticket(params) : 0); };
    queue.schedule_from(params, ticket(0), ticket);
  }

  // An item's first loads go in the order in which the last item frees their buffers.
  DEVICE void load(const HopperParams& params) {
    u32 key_count = 0, count = 0, prepared = 0;
    queue.for_each([&](const Work& work) {
      const TileLists& lists = params.attention.lists;
      const HeadWalks<Config> steps = work.steps.uniform();
      const int first = wave_uniform(work.sequence.queries.first), entry = wave_uniform(work.sequence.queries.entry);
      const int first_slot = wave_uniform(work.first_slot);
      const u32 first_count = count;
      const bool keys_first = kKeyStages > 1 || count == 0;
      auto load_keys = [&] { load_own(keys_of(key_count), key_channel.reserve(key_count), params.k, work); };
      NO_UNROLL
      for (Step step = steps.first(lists); steps.has(step); step = steps.after(lists, step), ++count) {
        const bool opens = count == first_count;
        if (opens && keys_first) load_keys();
        if (opens) load_own(values, value_channel.reserve(key_count), params.v, work);
        const u32 stage = query_channel.stage(count);
        Barrier& full = query_channel.reserve(count);
        if (elected()) {
          full.arrive_expecting(sizeof(queries[0]) + sizeof(dout[0]) + sizeof(stats[0]));
          queries[stage].load(params.q, full, step.head, first + step.first_query(), entry);
          dout[stage].load(params.dout, full, step.head, first + step.first_query(), entry);
        }
        if (opens) wait_until_prepared(params.attention, work, prepared);
        const Workspace<Config> workspace(params.attention, first_slot + step.tile, step.head);
        if (elected()) bulk_load(&stats[stage], workspace.statistics(), sizeof(stats[0]), full);
        if (opens && !keys_first) load_keys();
        key_count += opens;
      }
      if (lane_index() == 0) queue.ask_for_more();
      if (!stages_gradients(params.attention) || count == first_count) return;
      NO_UNROLL
      for (int i = 0; i < kGradientStages; ++i, ++count) {
        query_channel.reserve(count);
        query_channel.publish(count);
      }
    });
  }

  DEVICE auto& keys_of(u32 count) { return keys[key_channel.stage(count)]; }

  static DEVICE bool stages_gradients(const AttentionParams& params) { return kMayStage && params.stages_gradients; }
  // Nothing may be written past a sequence's end, so the wave that has that stores its own rows.
  static DEVICE bool can_store(const Work& work, int first_row) {
    return work.first_key + first_row + kStoredRows <= work.sequence.keys.capacity;
  }

  // Gives the borrowed stages back in the consumers' place.
  DEVICE void store_gradients(const HopperParams& params, int consumer_waves) {
    u32 count = 0;
    queue.for_each([&](const Work& work) {
      if (!stages_gradients(params.attention) || !work.steps.has(work.steps.first(params.attention.lists))) return;
      NO_UNROLL
      for (int first = 0; first < kKeys; first += kQueries, ++count) {
        gradient_channel.wait(count);
        const u32 stage = wave_uniform(borrowed_stages[gradient_channel.stage(count)]);
        const Span& span = work.sequence.keys;
        NO_UNROLL
        for (int row = 0; row < kQueries; row += kStoredRows) {
          if (lane_index() != 0 || !can_store(work, first + row)) continue;
          const int token = span.first + work.first_key + first + row;
          queries[stage].store(params.dk, work.kv_head, token, span.entry, row);
          dout[stage].store(params.dv, work.kv_head, token, span.entry, row);
        }
        bulk_commit();
        bulk_wait_read();
        if (lane_index() == 0) query_channel.free[stage].arrive(consumer_waves);
        gradient_channel.release(count);
      }
    });
  }

  // Acquiring dq's semaphore and releasing it are each a trip to the L2, too long for the consumers. So the producer's
  // spare waves make them, for alternate steps.
  DEVICE void order_dq(const AttentionParams& params, u32 wave) {
    u32 count = 0;
    queue.for_each([&](const Work& work) {
      const TileLists& lists = params.lists;
      NO_UNROLL
      for (Step step = work.steps.first(lists); work.steps.has(step); step = work.steps.after(lists, step), ++count) {
        if (semaphore_channel.stage(count) != wave) continue;
        const Semaphore semaphore{Workspace<Config>(params, work.slot(step), step.head).semaphores(),
                                  work.turn(lists, step)};
        semaphore.acquire();
        semaphore_channel.publish(count);
        semaphore_channel.reserve(count + kSemaphoreWaves);
        semaphore.release();
      }
    });
  }

 private:
  // The consumers add to dq only after they have had the statistics, so the loading wave waits for all of them.
  static DEVICE void wait_until_prepared(const AttentionParams& params, const Work& work, u32& reached) {
    if (params.start == kEarly) pdl_wait();
    if (!kOverlaps || params.prepared.workers == 0) return;
    const u32 end =
        end_of_sweep(params.queries, params.batch, params.prepared, work.sequence.batch, work.steps.heads.end - 1);
    if (end <= reached) return;
    reached = wave_uniform(wait_for(params.prepared, end));
    global_proxy_fence();
  }

  // The item's keys, or its values.
  template <class Tile>
  static DEVICE void load_own(Tile& tile, Barrier& full, const TensorMap& map, const Work& work) {
    if (!elected()) return;
    const Span& span = work.sequence.keys;
    full.arrive_expecting(sizeof(Tile));
    tile.load(map, full, work.kv_head, span.first + work.first_key, span.entry);
  }
};

}  // namespace flash_ck
