// The backward pass of sequences whose keys fit one tile, in one launch. A block has all of dq's terms, so it needs
// no workspace and no atomics, and it works out its own statistics.
#pragma once

#include "pipelines/portable/backward.h"

namespace flash_ck {

template <class Config>
struct PortableWholeBackward : PortableBackward<Config> {
  using Base = PortableBackward<Config>;
  using Params = AttentionParams;
  using Tiles = typename Base::Tiles;
  using Work = typename Base::Work;
  using Step = typename Base::Step;
  using Shared = typename Base::Shared;
  using Resident = typename Base::Resident;
  static constexpr int kQueries = Config::kQueries, kKeys = Config::kKeys;

  // A wave's parts of one tile of dq.
  struct Dq {
    typename Tiles::DqPart parts[Tiles::kWaveParts] = {};

    DEVICE void add(const Resident& resident, Shared& shared) {
      Base::for_each_part([&](int i, int part) { Base::multiply_dq(parts[i], i, part, resident, shared); });
    }
    DEVICE void store(const Params& params, const Work& work, int head, int tile) const {
      Base::for_each_part([&](int i, int part) {
        store_dq<Config>(params, work.sequence.queries, head, tile * kQueries + Tiles::part_row(part),
                         Tiles::part_column(part), parts[i]);
      });
    }
  };

  static DEVICE void run(const Params& params, Shared& shared) {
    const u32 heads = params.kv_heads * params.splits;
    Work work = Work::of(params, u32(block_index()) / heads - bool(params.keys.offsets), u32(block_index()) % heads);
    const Range own = work.share(params, Range{0, work.sequence.queries.capacity}.tiles(kQueries));
    const int key_tiles = ceil_div(work.sequence.keys.capacity, kKeys);

    NO_UNROLL
    for (int key_tile = 0; key_tile < key_tiles; ++key_tile) {
      if (key_tile > 0) block_sync();
      work.take(key_tile, own);
      Base::attend(params, work, shared, [&](Step step, const Resident& resident) {
        Dq dq;
        dq.add(resident, shared);
        dq.store(params, work, step.head, step.tile);
      });
    }

    const bool overlong = work.band.keys > kKeys;
    const Range done = overlong ? Range{} : work.band.queries_of({0, kKeys}).tiles(kQueries);
    if (rarely(!done.contains(own))) finish_dq(params, work, own, done, shared);
  }

  // For the queries that see no key, and for a sequence that is longer than its hint said. Each tile of dq is then
  // summed over all of its keys, which costs their scores a second time.
  static DEVICE void finish_dq(const Params& params, Work work, Range own, Range done, Shared& shared) {
    const Range heads = work.steps.heads;
    NO_UNROLL
    for (int head = heads.begin; head < heads.end; ++head) {
      NO_UNROLL
      for (int tile = own.begin; tile < own.end; ++tile) {
        if (done.contains(tile)) continue;
        block_sync();
        typename Tiles::OwnStatistics statistics;  // for `delta`
        statistics.fetch(params, work.sequence.queries, head, tile * kQueries);
        statistics.commit(params, shared.stages[0].stats);

        Dq dq;
        work.steps.heads = {head, head + 1};
        const Range key_tiles = work.band.keys_of({tile * kQueries, (tile + 1) * kQueries}).tiles(kKeys);
        NO_UNROLL
        for (int key_tile = key_tiles.begin; key_tile < key_tiles.end; ++key_tile) {
          block_sync();
          work.take(key_tile, {tile, tile + 1});
          Base::template attend</*kOnlyDs=*/true>(params, work, shared,
                                                  [&](Step, const Resident& resident) { dq.add(resident, shared); });
        }
        dq.store(params, work, head, tile);
      }
    }
  }
};

}  // namespace flash_ck
