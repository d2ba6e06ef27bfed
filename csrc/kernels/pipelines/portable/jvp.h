// The forward pass with its tangent, on MFMA, WMMA and mma.sync. A tile's values and their tangents are loaded while
// its keys are used, and the next keys while the values are.
#pragma once

#include "pipelines/jvp_rows.h"
#include "pipelines/portable/forward_tiles.h"

namespace flash_ck {

template <class Config>
struct PortableJvp {
  using Params = AttentionParams;
  using Tiles = ForwardTiles<Config>;
  using Work = ForwardWork<Config>;
  using Product = typename Tiles::Product;
  using ValueProduct = typename Tiles::ValueProduct;
  using Scores = typename Tiles::Scores;
  using Sums = typename Tiles::Sums;
  using Rows = JvpRows<Config, Scores>;

  static constexpr int kThreads = Tiles::kThreads, kOccupancy = Config::kOccupancy;
  static_assert(!(Config::kOneBuffer && Config::kAsync), "registers hold a tile until the buffer is free");

  template <class Tile, bool kTangent>
  struct Pair {
    Tile primal;
    If<kTangent, Tile> tangent;
  };
  using Keys = Pair<typename KeyStream<Config>::KeyTile, Config::kKeyTangent>;
  using Values = Pair<typename KeyStream<Config>::ValueTile, Config::kValueTangent>;

  struct Apart {
    Keys keys;
    Values values;
  };
  union InTurn {
    Keys keys;
    Values values;
  };
  struct Shared {
    If<Config::kOneBuffer, InTurn, Apart> tiles;
    Pair<typename Tiles::QueryRoom, Config::kQueryTangent> queries;
  };

  // Each `commit` ends with the whole block seeing what was fetched, and done with what it used before.
  class Stream {
   public:
    DEVICE Stream(const Params& params, const Work& work, Shared& shared)
        : keys_(shared.tiles.keys),
          values_(shared.tiles.values),
          primals_(params, work),
          tangents_(params, work, params.dk, params.dv) {}

    DEVICE void fetch_keys(int step) {
      pages_ = primals_.pages_of(step);
      primals_.fetch_keys(keys_.primal, pages_);
      if constexpr (Config::kKeyTangent) tangents_.fetch_keys(keys_.tangent, pages_);
    }
    DEVICE void fetch_values() {
      primals_.fetch_values(values_.primal, pages_);
      if constexpr (Config::kValueTangent) tangents_.fetch_values(values_.tangent, pages_);
    }

    DEVICE void commit_keys() {
      if constexpr (Config::kOneBuffer) block_sync();
      primals_.commit_keys(keys_.primal);
      if constexpr (Config::kKeyTangent) tangents_.commit_keys(keys_.tangent);
      wait();
    }
    DEVICE void commit_values() {
      if constexpr (Config::kOneBuffer) block_sync();
      primals_.commit_values(values_.primal);
      if constexpr (Config::kValueTangent) tangents_.commit_values(values_.tangent);
      wait();
    }

   private:
    static DEVICE void wait() {
      if constexpr (Config::kAsync) async_commit(), async_wait<0>();
      block_sync();
    }

    Keys& keys_;
    Values& values_;
    KeyStream<Config> primals_, tangents_;
    typename KeyStream<Config>::Pages pages_;
  };

  static DEVICE auto load_query_tangents(const Params& params, const Work& work, const Rows& rows, Shared& shared) {
    if constexpr (Config::kQueryTangent)
      return Tiles::load_queries(params.dq, work, rows, shared.queries.tangent);
    else
      return None{};
  }

  static DEVICE void attend(const Params& params, const Work& work, Rows& rows, Sums& out, Sums& dout, Shared& shared) {
    const auto q = Tiles::load_queries(params.q, work, rows, shared.queries.primal);
    const auto dq = load_query_tangents(params, work, rows, shared);
    const Keys& keys = shared.tiles.keys;
    const Values& values = shared.tiles.values;
    auto add_to = [](Sums& sums, const typename Tiles::Weights& weights, const auto& tile) {
      multiply<ValueProduct, Config::kKeys>(sums, weights, tile.template columns<ValueProduct>(Tiles::first_column()));
    };
    const Range steps = work.walk.steps;
    Stream stream(params, work, shared);
    stream.fetch_keys(steps.end - 1);

    NO_UNROLL
    for (int step = steps.end - 1; step >= steps.begin; --step) {
      stream.commit_keys();
      stream.fetch_values();
      rows.begin(step);
      rows.fetch_bits(step);
      rows.draw();
      Scores scores, tangents;
      scores.clear();
      tangents.clear();
      multiply<Product, Tiles::kDepth>(scores, q, keys.primal.rows());
      if constexpr (Config::kQueryTangent) multiply<Product, Tiles::kDepth>(tangents, dq, keys.primal.rows());
      if constexpr (Config::kKeyTangent) multiply<Product, Tiles::kDepth>(tangents, q, keys.tangent.rows());

      typename Tiles::Weights weights, weighted;
      rows.weigh(scores, tangents, weights, weighted, out, dout);

      stream.commit_values();
      if (step > steps.begin) stream.fetch_keys(step - 1);
      add_to(out, weights, values.primal);
      if constexpr (Rows::kScoreTangent) add_to(dout, weighted, values.primal);
      if constexpr (Config::kValueTangent) add_to(dout, weights, values.tangent);
    }
  }

  static DEVICE void run(const Params& params, Shared& shared) {
    const Work work = Work::find(params, block_index());
    if (!work.exists()) return;
    Rows rows(params, work, Tiles::first_row());
    Sums out, dout;
    out.clear();
    dout.clear();
    if (!work.walk.steps.empty()) attend(params, work, rows, out, dout, shared);
    rows.finish(out, dout, Tiles::first_column());
  }
};

}  // namespace flash_ck
