// How the waves of a Hopper block work together. Blocks are persistent. The first warpgroup is the producer: one of its
// waves finds the work and one loads it. It gives its registers to the other warpgroups, the consumers, which compute.
#pragma once

#include "pipelines/progress.h"
#include "tile/swizzled_tile.h"

namespace flash_ck {

// The barriers of a ring of buffers between producing and consuming waves. Each side counts the buffers it has had.
template <int kStages>
struct Channel {
  Barrier full[kStages], free[kStages];

  DEVICE void init(int consumer_waves, int producer_waves = 1) {
    UNROLL
    for (int i = 0; i < kStages; ++i) {
      full[i].init(producer_waves);
      free[i].init(consumer_waves);
    }
  }

  // Where a count has got to. A hot loop keeps this in its place, which saves it the divisions.
  struct Cursor {
    u32 stage, parity;

    DEVICE Cursor(u32 count) : stage(count % kStages), parity(count / kStages & 1) {}
    DEVICE Cursor next() const {
      Cursor after = *this;
      if (++after.stage == kStages) after.stage = 0, after.parity ^= 1;
      return after;
    }
  };

  static DEVICE u32 stage(Cursor at) { return at.stage; }

  // For the producer: waits until the buffer may be filled, and gives the barrier to announce it on.
  DEVICE Barrier& reserve(Cursor at) {
    free[at.stage].wait(at.parity ^ 1);
    return full[at.stage];
  }

  // The same where so many buffers are always to stay free.
  DEVICE Barrier& reserve(u32 count, int idle) {
    reserve(count + idle);
    return full[stage(count)];
  }

  // For a producer that uses ordinary stores, once its lanes have fenced and met.
  DEVICE void publish(Cursor at) {
    if (lane_index() == 0) full[at.stage].arrive();
  }

  DEVICE void wait(Cursor at) { full[at.stage].wait(at.parity); }
  // The wave's lanes must be done with the buffer: a wgmma wait, or `wave_sync`, says so.
  DEVICE void release(Cursor at) {
    if (lane_index() == 0) free[at.stage].arrive();
  }
};

// Each returns to 0 with a launch's last draw, and so is ready for the next.
DEVICE_VARIABLE u32 work_counters[kCounterSlots];

// Hands work from the wave that finds it to all the others. An item is drawn only when the loading wave asks, near
// the end of the one before: the later that is, the more evenly the blocks finish.
template <class Work>
class WorkQueue {
 public:
  DEVICE void init(int consumer_waves) {
    channel_.init(consumer_waves);
    asked_.init(1);
  }

  // One lane of the loading wave calls this, once for each item.
  DEVICE void ask_for_more() { asked_.arrive(); }

  // The block reports its `progress`, if that has any workers.
  DEVICE void schedule(const AttentionParams& params, const Progress& progress = {}) {
    const u32 given =
        params.start == kBeside && params.counter_slot >= 0 ? 0 : block_count();  // the items that are not drawn
    auto draw = [&](u32 last) {
      if (params.counter_slot < 0) return last + block_count();
      const u32 last_draw = params.work_items - given + block_count() - 1;
      return given + wave_uniform(lane_index() == 0 ? atomic_cycle(&work_counters[params.counter_slot], last_draw) : 0);
    };
    schedule_from(params, given ? block_index() : draw(0), draw, progress);
  }

  // The block's items are `index`, then each one's `next(index)`.
  template <class Next>
  DEVICE void schedule_from(const AttentionParams& params, u32 index, Next next, const Progress& progress = {}) {
    for (u32 round = 0;; ++round) {
      if (round > 0) {
        asked_.wait(~round & 1);
        channel_.reserve(round);
      }
      Slot& slot = slots_[channel_.stage(round)];
      bool found = false;
      for (bool first = round == 0; !found; first = false) {
        if (!first) index = next(index);
        if (index >= u32(params.work_items)) break;
        const Work work = Work::find(params, index);
        found = work.exists();
        if (lane_index() == 0) slot.work = work;
      }
      if (round == 0) block_sync();  // see `open_producer`
      if (lane_index() == 0) slot.found = found;
      channel_.publish(round);
      if (progress.workers > 0) {
        channel_.reserve(round + kSlots - 1);  // the slot of the round before
        if (lane_index() == 0) report(progress, block_index(), found ? index : kNoItemLeft);
      }
      if (!found) return;
    }
  }

  template <class Serve>
  DEVICE void for_each(Serve serve) {
    NO_UNROLL
    for (u32 round = 0;; ++round) {
      channel_.wait(round);
      const Slot& slot = slots_[channel_.stage(round)];
      if (!wave_uniform(slot.found)) return;
      serve(slot.work);
      wave_sync();
      channel_.release(round);
    }
  }

 private:
  struct Slot {
    Work work;
    int found;
  };

  static constexpr int kSlots = 3;

  Barrier asked_;
  Channel<kSlots> channel_;
  Slot slots_[kSlots];
};

// The 64K registers of a multiprocessor are shared out equally at launch, and then as each warpgroup needs them.
template <int kThreads>
constexpr int kRegistersAtLaunch = 65536 / kThreads / 8 * 8;

template <int kThreads, int kRegisters>
DEVICE void take_registers() {
  if constexpr (kRegisters < kRegistersAtLaunch<kThreads>)
    shrink_registers<kRegisters>();
  else
    grow_registers<kRegisters>();
}

constexpr int kLoadingWave = 0, kSchedulingWave = 1;

// One thread sets up the barriers, and all wait for that: the scheduling wave only once it has found its first item.
template <class Init>
DEVICE void open_producer(int wave, Init init) {
  if (thread_index() == 0) {
    init();
    proxy_fence();
  }
  if (wave != kSchedulingWave) block_sync();
}

// A producer, and consumers that are all alike. The producer spills a little below 40, which costs nothing that shows.
template <int kGroups, int kProducerRegisters>
struct Roles {
  static constexpr int kThreads = (kGroups + 1) * kGroupThreads, kConsumerWaves = kGroups * kGroupWaves;
  static constexpr int kConsumerRegisters =
      (kRegistersAtLaunch<kThreads> * (kGroups + 1) - kProducerRegisters) / kGroups / 8 * 8;

  template <class Init, class Produce, class Consume>
  static DEVICE void run(Init init, Produce produce, Consume consume) {
    const int wave = wave_index();
    if (wave < kGroupWaves) {
      if constexpr (kGroups > 1) take_registers<kThreads, kProducerRegisters>();
      open_producer(wave, init);
      produce(wave);
    } else {
      if constexpr (kGroups > 1) take_registers<kThreads, kConsumerRegisters>();
      block_sync();
      consume(wave - kGroupWaves);
      bulk_wait_read();  // shared memory must outlive the stores that read it
    }
  }
};

}  // namespace flash_ck
