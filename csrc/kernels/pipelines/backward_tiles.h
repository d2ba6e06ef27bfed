// Where the backward pass keeps its operands when each wave multiplies alone. A block owns a tile of keys, with its dK
// and dV, and the queries stream through shared memory. dQ needs all of the block's keys, so dS goes through shared
// memory too; its parts are dealt to the waves and added to the workspace.
#pragma once

#include "attention/backward_work.h"
#include "pipelines/backward_queries.h"
#include "tile/copy.h"
#include "tile/operands.h"

namespace flash_ck {

template <class Config>
struct BackwardTiles {
  using Work = BackwardWork<Config>;
  using Step = typename Work::Step;
  using T = typename Config::Element;
  using Product = Mma<typename Config::Factor, Config::kBlockSize, /*kMirrored=*/true>;
  using Stats = Statistics<Config>;

  static constexpr int kWaves = Config::kWaves, kThreads = kWaves * kWaveSize;
  static constexpr int kQueries = Config::kQueries, kKeys = Config::kKeys, kStages = Config::kStages;
  // Where dK and dV would not fit a wave's registers, several take the same keys and part of the columns each. They
  // all make the same scores; or a slice of the queries' each, and then trade P and dS through shared memory.
  static constexpr int kSharers = Config::kWavesPerKey, kWaveRows = kKeys * kSharers / kWaves;
  static constexpr int kSlices = Config::kQuerySlices;
  static constexpr int kDepth = round_up(Config::kHeadDim, max(32, 16 * kSharers)),
                       kWidth = round_up(Config::kValueDim, max(32, 16 * kSharers));
  // The parts of dQ: as tall as they can be while each wave has one.
  static constexpr int kPartColumns = kQueries == Config::kBlockSize && !Config::kWhole ? Config::kBlockSize : 32,
                       kPartsAcross = kDepth / kPartColumns;
  static constexpr int kPartsDown = kWaves >= 4 * kPartsAcross ? 4 : kWaves >= 2 * kPartsAcross ? 2 : 1;
  static constexpr int kPartRows = max(Config::kBlockSize, kQueries / kPartsDown);
  static constexpr int kParts = kQueries / kPartRows * kPartsAcross, kWaveParts = ceil_div(kParts, kWaves);
  static_assert(kWaves <= kSemaphores);
  static_assert(kSlices == 1 || sizeof(T) == 2, "a slice is read back in its natural order, not the accumulator's");

  using Scores = Fragment<Config::kBlockSize, kWaveRows, kQueries / kSlices>;
  using DqPart = Fragment<Config::kBlockSize, kPartRows, kPartColumns>;
  static constexpr Images kStreamImages = Config::kTransposedImages ? Images::kBoth : Images::kPlain;
  using QueryTile = SharedTile<Product, kQueries, kDepth, kStreamImages>;
  using GradientTile = SharedTile<Product, kQueries, kWidth, kStreamImages>;
  using KeyTile = SharedTile<Product, kKeys, kDepth>;
  using ValueTile = SharedTile<Product, kKeys, kWidth>;
  using DsTile = SharedTile<Product, kKeys, kQueries, Product::kReadsTransposed ? Images::kPlain : Images::kTransposed,
                            Writer::kFragment>;

  struct Stage {
    QueryTile queries;
    GradientTile dout;
    Stats stats;
  };
  struct Shared {
    Stage stages[kStages];
    DsTile ds;
    If<(kSlices > 1), DsTile> weights;
    If<!Config::kKeysInRegisters, KeyTile> keys;
    If<!Config::kValuesInRegisters, ValueTile> values;
  };

  static DEVICE int part_row(int part) { return part / kPartsAcross * kPartRows; }
  static DEVICE int part_column(int part) { return part % kPartsAcross * kPartColumns; }

  // The block's keys and values as operands: a wave's own rows of both, and the columns of K for its parts of dQ.
  class Resident {
    static constexpr bool kHoldsKeys = Config::kKeysInRegisters, kHoldsValues = Config::kValuesInRegisters;

   public:
    DEVICE Resident(const TokenRows<T>& keys, const TokenRows<T>& values, int first_key, int first_row, Shared& shared)
        : shared_(shared), first_row_(first_row) {
      auto key = [&](int r) { return first_key + first_row + Scores::lane_row() + Scores::row_offset(r); };
      TileCopy<KeyTile, T, Config::kHeadDim, kThreads, Config::kAsync> key_copy;
      TileCopy<ValueTile, T, Config::kValueDim, kThreads, Config::kAsync> value_copy;
      if constexpr (kHoldsKeys)
        keys_.template load<Config::kHeadDim>([&](int r) { return keys(key(r)); });
      else
        key_copy.fetch(shared.keys, keys.template from<kKeys>(first_key));
      if constexpr (kHoldsValues)
        values_.template load<Config::kValueDim>([&](int r) { return values(key(r)); });
      else
        value_copy.fetch(shared.values, values.template from<kKeys>(first_key));

      if constexpr (kHoldsKeys) {
        UNROLL
        for (int i = 0; i < kWaveParts; ++i) {
          const int first_column = part_column(i * kWaves + wave_index());
          key_columns_[i].gather([&](int row, int column) {
            return keys(first_key + row)[min(first_column + column, Config::kHeadDim - 1)].bits;
          });
        }
      } else {
        key_copy.commit(shared.keys);
      }
      if constexpr (!kHoldsValues) value_copy.commit(shared.values);
    }

    DEVICE decltype(auto) keys() const {
      if constexpr (kHoldsKeys)
        return (keys_);
      else
        return shared_.keys.rows(first_row_);
    }
    DEVICE decltype(auto) values() const {
      if constexpr (kHoldsValues)
        return (values_);
      else
        return shared_.values.rows(first_row_);
    }
    DEVICE decltype(auto) key_columns(int i, int first_column) const {
      if constexpr (kHoldsKeys)
        return (key_columns_[i]);
      else
        return shared_.keys.columns(first_column);
    }

   private:
    Shared& shared_;
    int first_row_;
    If<kHoldsKeys, Operands<Product, kWaveRows, kDepth>> keys_;
    If<kHoldsValues, Operands<Product, kWaveRows, kWidth>> values_;
    If<kHoldsKeys, Operands<Product, kPartColumns, kKeys>> key_columns_[kWaveParts];
  };

  static DEVICE TokenRows<T> key_rows(const View& view, const Work& work) {
    return {view, work.sequence.keys, work.kv_head, work.band.live_keys()};
  }

  // A tile's statistics, as the kernel before left them in the workspace.
  class PreparedStatistics {
    using Cell = Words<kWaveSize == 64 ? 1 : 4>;
    static constexpr int kCells = sizeof(Stats) / sizeof(Cell);

   public:
    DEVICE void fetch(const AttentionParams& params, int slot, int head) {
      static_assert(kCells <= kThreads);
      const Stats* stats = Workspace<Config>(params, slot, head).statistics();
      cell_ = reinterpret_cast<const Cell*>(stats)[min(thread_index(), kCells - 1)];
    }
    DEVICE void commit(const AttentionParams&, Stats& stats) const {
      if (thread_index() < kCells) reinterpret_cast<Cell*>(&stats)[thread_index()] = cell_;
    }

   private:
    Cell cell_;
  };

  // The same, worked out by the block itself.
  class OwnStatistics {
    using Query = QueryStatistics<Config>;
    static constexpr int kRows = kThreads / Query::kLanes, kPasses = ceil_div(kQueries, kRows);

   public:
    DEVICE void fetch(const AttentionParams& params, const Span& span, int head, int first_query) {
      for_each_row([&](int pass, int row) { queries_[pass].fetch(params, span, head, first_query + row); });
    }
    DEVICE void commit(const AttentionParams& params, Stats& stats) const {
      for_each_row([&](int pass, int row) { queries_[pass].commit(params, stats, row); });
    }

   private:
    template <class Each>
    static DEVICE void for_each_row(Each each) {
      UNROLL
      for (int pass = 0; pass < kPasses; ++pass) {
        const int row = pass * kRows + u32(thread_index()) % kThreads / Query::kLanes;
        if ((pass + 1) * kRows <= kQueries || row < kQueries) each(pass, row);
      }
    }

    Query queries_[kPasses];
  };

  // Brings tiles of queries, with their gradients and statistics, into the stages.
  class Stream {
   public:
    DEVICE Stream(const AttentionParams& params, const Work& work) : params_(params), work_(work) {}

    DEVICE void fetch(Step step, Stage& stage) {
      if (!Config::kOnDemand && !work_.steps.has(step)) return;
      auto rows = [&](const View& view) {
        return TokenRows<T>(view, work_.sequence.queries, step.head, work_.band.live_queries());
      };
      queries_.fetch(stage.queries, rows(params_.q).template from<kQueries>(step.first_query()));
      dout_.fetch(stage.dout, rows(params_.dout).template from<kQueries>(step.first_query()));
      if constexpr (Config::kWhole)
        stats_.fetch(params_, work_.sequence.queries, step.head, step.first_query());
      else
        stats_.fetch(params_, work_.slot(step), step.head);
      if constexpr (Config::kAsync) async_commit();
    }

    DEVICE void commit(Stage& stage) {
      queries_.commit(stage.queries);
      dout_.commit(stage.dout);
      stats_.commit(params_, stage.stats);
      if constexpr (Config::kAsync) async_wait<0>();
    }

   private:
    const AttentionParams& params_;
    const Work& work_;
    TileCopy<QueryTile, T, Config::kHeadDim, kThreads, Config::kAsync> queries_;
    TileCopy<GradientTile, T, Config::kValueDim, kThreads, Config::kAsync> dout_;
    If<Config::kWhole, OwnStatistics, PreparedStatistics> stats_;
  };

  // Without queries, nothing waits, and no kernel has cleared the tickets' counter.
  static DEVICE u32 own_item(const AttentionParams& params, Shared& shared) {
    if (!Config::kDeterministic || params.queries.tokens == 0) return block_index();
    int& ticket = *reinterpret_cast<int*>(&shared.ds);  // the loop has a barrier before dS is first written
    if (thread_index() == 0) ticket = take_ticket(params);
    block_sync();
    return wave_uniform(ticket);
  }
};

}  // namespace flash_ck
