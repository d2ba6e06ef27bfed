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

  SwizzledTile<T, kKeys, kDepth> keys;
  SwizzledTile<T, kKeys, kWidth> values;
  SwizzledTile<T, kQueries, kDepth> queries[kStages];
  SwizzledTile<T, kQueries, kWidth> dout[kStages];
  // Not last: compute-sanitizer takes the addends' step to read twice the bytes that it does.
  Statistics<Config> stats[kStages];
  SwizzledTile<T, kKeys, kQueries> ds[kDsStages];
  Channel<1> key_channel;
  Channel<kStages> query_channel;
  Channel<kDsStages> ds_channel;
  WorkQueue<Work> queue;
  Channel<kSemaphoreWaves> semaphore_channel;

  DEVICE void init(int consumer_waves) {
    key_channel.init(consumer_waves);
    query_channel.init(consumer_waves);
    ds_channel.init(consumer_waves, kKeys / 16);
    queue.init(consumer_waves + 1 + (Config::kDeterministic ? kSemaphoreWaves : 0));
    if constexpr (Config::kDeterministic) semaphore_channel.init(consumer_waves);
  }

  // Without queries, nothing waits, and no kernel has cleared the tickets' counter.
  DEVICE void schedule(const AttentionParams& params) {
    if (!Config::kDeterministic || params.queries.tokens == 0) return queue.schedule(params);
    auto ticket = [&](u32) { return wave_uniform(lane_index() == 0 ? take_ticket(params) : 0); };
    queue.schedule(params, ticket(0), ticket);
  }

  // The first queries go before the keys, whose only buffer is the last to come free.
  DEVICE void load(const HopperParams& params) {
    prefetch(params.q), prefetch(params.dout), prefetch(params.k), prefetch(params.v);
    u32 key_count = 0, count = 0;
    queue.for_each([&](const Work& work) {
      const TileLists& lists = params.attention.lists;
      const HeadWalks<Config> steps = work.steps.uniform();
      const int first = wave_uniform(work.sequence.queries.first), entry = wave_uniform(work.sequence.queries.entry);
      const int first_slot = wave_uniform(work.first_slot);
      const u32 first_count = count;
      NO_UNROLL
      for (Step step = steps.first(lists); steps.has(step); step = steps.after(lists, step), ++count) {
        const u32 stage = query_channel.stage(count);
        Barrier& full = query_channel.reserve(count);
        if (lane_index() == 0) {
          const Workspace<Config> workspace(params.attention, first_slot + step.tile, step.head);
          full.arrive_expecting(sizeof(queries[0]) + sizeof(dout[0]) + sizeof(stats[0]));
          queries[stage].load(params.q, full, step.head, first + step.first_query(), entry);
          dout[stage].load(params.dout, full, step.head, first + step.first_query(), entry);
          bulk_load(&stats[stage], workspace.statistics(), sizeof(stats[0]), full);
        }
        if (count == first_count) load_keys(params, work, key_channel.reserve(key_count++));
      }
      if (lane_index() == 0) queue.ask_for_more();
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
  DEVICE void load_keys(const HopperParams& params, const Work& work, Barrier& full) {
    if (lane_index() != 0) return;
    const Span& span = work.sequence.keys;
    full.arrive_expecting(sizeof(keys) + sizeof(values));
    keys.load(params.k, full, work.kv_head, span.first + work.first_key, span.entry);
    values.load(params.v, full, work.kv_head, span.first + work.first_key, span.entry);
  }
};

}  // namespace flash_ck
