// What the three kernels of the backward pass hand to one another, for each tile of queries of each head.
#pragma once

#include "tile/addends.h"
#include "tile/blocked.h"
#include "tile/store.h"

namespace flash_ck {

template <int kQueries>
struct alignas(16) PlainStatistics {
  // A weight is exp2((logit - base) x log2(e) + shift). The base is 0 unless the LSE is large; it is +inf for a query
  // that is dead or sees no key.
  float base[kQueries], shift[kQueries];
  float delta[kQueries];  // sum(dout * out) - dlse

  static constexpr int kLse = 0, kDelta = 1;  // among the addends
  static constexpr const Addends* addends = nullptr;
};

// Hopper's lanes would wait long behind the products to read those, so there the products add them.
template <int kQueries>
struct FoldedStatistics : PlainStatistics<kQueries> {
  Addends addends[kQueries];  // -lse / scale, or 0 where the LSE is large or the scale unusual; and -delta
};

template <class Config>
using Statistics = If<Config::kFoldsStatistics, FoldedStatistics<Config::kQueries>, PlainStatistics<Config::kQueries>>;

// The next work item of a deterministic pass. An item waits only for those before it, so a block that holds one of
// them is always running, in whatever order the GPU starts its blocks. One thread of a block calls this.
DEVICE u32 take_ticket(const AttentionParams& params) { return atomic_increment(params.turns); }

// Lets the key tiles add to a part of dq in a fixed order. A tile's turn is its place in that order.
struct Semaphore {
  int* counter;
  int turn;

  DEVICE void acquire() const {
    while (lane_index() == 0 && load_acquire(counter) < turn) {
    }
    wave_sync();
  }
  DEVICE void release() const {
    wave_sync();  // the first lane's release then covers the additions of all
    if (lane_index() == 0) store_release(counter, turn + 1);
  }
};

template <class Config>
class Workspace {
 public:
  static constexpr int kDqColumns = Config::kDqColumns;
  static_assert(sizeof(Statistics<Config>) == 4 * statistics_words(Config::kFoldsStatistics) * Config::kQueries);

  DEVICE Workspace(const AttentionParams& params, int slot, int head)
      : params_(params), tile_(i64(slot) * params.heads + head) {}

  DEVICE Statistics<Config>* statistics() const {
    return reinterpret_cast<Statistics<Config>*>(params_.statistics) + tile_;
  }
  DEVICE BlockedSums<Config::kBlockSize, kDqColumns> dq() const {
    return {params_.dq_sums + tile_ * (Config::kQueries * kDqColumns)};
  }
  DEVICE void clear_dq(Range rows, int thread, int threads) const {
    for (int i = thread; i < rows.size() * kDqColumns / 4; i += threads)
      reinterpret_cast<Words<4>*>(dq().origin + rows.begin * kDqColumns)[i] = Words<4>{};
  }
  DEVICE int* semaphores() const { return params_.turns + first_semaphore(tile_); }

 private:
  const AttentionParams& params_;
  i64 tile_;
};

}  // namespace flash_ck
