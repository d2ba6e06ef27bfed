// How the waves of a Hopper block work together. Blocks are persistent. The first warpgroup is the producer: one of its
// waves finds the work and one loads it. It gives its registers to the other warpgroups, the consumers, which compute.
#pragma once

#include "attention/sequence.h"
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

  static DEVICE u32 stage(u32 count) { return count % kStages; }

  // For the producer: waits until the buffer may be filled, and gives the barrier to announce it on.
  DEVICE Barrier& reserve(u32 count) {
    free[stage(count)].wait(~(count / kStages) & 1);
    return full[stage(count)];
  }

  // For a producer that uses ordinary stores, once its lanes have fenced and met.
  DEVICE void publish(u32 count) {
    if (lane_index() == 0) full[stage(count)].arrive();
  }

  DEVICE void wait(u32 count) { full[stage(count)].wait(count / kStages & 1); }
  // The wave's lanes must be done with the buffer: a wgmma wait, or `wave_sync`, says so.
  DEVICE void release(u32 count) {
    if (lane_index() == 0) free[stage(count)].arrive();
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

  DEVICE void schedule(const AttentionParams& params) {
    schedule(params, block_index(), [&](u32 last) { return draw(params, last); });
  }

  // The block's items are `index`, then each one's `next(index)`.
  template <class Next>
  DEVICE void schedule(const AttentionParams& params, u32 index, Next next) {
    for (u32 round = 0;; ++round) {
      asked_.wait(~round & 1);
      Barrier& full = channel_.reserve(round);
      Slot& slot = slots_[channel_.stage(round)];
      bool found = false;
      for (bool first = round == 0; !found; first = false) {
        if (!first) index = next(index);
        if (index >= u32(params.work_items)) break;
        const Work work = Work::find(params, index);
        found = work.exists();
        if (lane_index() == 0) slot.work = work;
      }
      if (lane_index() == 0) {
        slot.found = found;
        full.arrive();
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

  static DEVICE u32 draw(const AttentionParams& params, u32 last) {
    if (params.counter_slot < 0) return last + block_count();
    return block_count() + wave_uniform(lane_index() == 0
                                            ? atomic_cycle(&work_counters[params.counter_slot], params.work_items - 1)
                                            : 0);
  }

  Barrier asked_;
  Channel<3> channel_;
  Slot slots_[3];
};

// The 64K registers of a multiprocessor, shared out. The producer spills a little below 40, which costs nothing that
// shows.
template <int kGroups, int kProducerRegisters>
struct Roles {
  static constexpr int kThreads = (kGroups + 1) * kGroupThreads, kConsumerWaves = kGroups * kGroupWaves;
  static constexpr int kAtLaunch = 65536 / kThreads / 8 * 8;
  static constexpr int kConsumerRegisters = (kAtLaunch * (kGroups + 1) - kProducerRegisters) / kGroups / 8 * 8;

  template <class Init, class Produce, class Consume>
  static DEVICE void run(Init init, Produce produce, Consume consume) {
    const int wave = wave_index();
    if (thread_index() == 0) {
      init();
      proxy_fence();
    }
    block_sync();
    if (wave < kGroupWaves) {
      if constexpr (kGroups > 1) shrink_registers<kProducerRegisters>();
      produce(wave);
    } else {
      if constexpr (kGroups > 1) grow_registers<kConsumerRegisters>();
      consume(wave - kGroupWaves);
      bulk_wait_read();  // shared memory must outlive the stores that read it
    }
  }
};

}  // namespace flash_ck
