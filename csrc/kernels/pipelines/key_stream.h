// Tiles of keys and values on their way into shared memory, from whatever layout they have.
#pragma once

#include "attention/forward_work.h"
#include "tile/copy.h"

namespace flash_ck {

template <class Config>
class KeyStream {
  using Work = ForwardWork<Config>;
  using T = typename Config::Element;
  using Stored = typename Config::CacheElement;
  using Product = Mma<T, Config::kBlockSize>;
  static constexpr int kThreads = Config::kWaves * kWaveSize, kKeys = Config::kKeys;
  // An fp8 cache that is widened late is copied as if each two of its elements were one T.
  static constexpr int kPairing = Config::kWidensLate ? 2 : 1;
  using Copied = If<Config::kWidensLate, T, Stored>;

 public:
  static constexpr int kDepth = round_up(Config::kHeadDim, max(32, Product::kDepth)),
                       kWidth = round_up(Config::kValueDim, 32);
  using KeyTile = SharedTile<Product, kKeys, kDepth / kPairing>;
  using ValueTile =
      SharedTile<Product, kKeys, kWidth / kPairing,
                 Product::kReadsTransposed && !Config::kColumnMajorValues ? Images::kPlain : Images::kTransposed>;
  using KeyCopy =
      TileCopy<KeyTile, Copied, Config::kHeadDim / kPairing, kThreads, Config::kAsync, Config::kKeyLoadBytes>;
  using ValueCopy =
      If<Config::kColumnMajorValues, ColumnMajorCopy<ValueTile, Stored, Config::kValueDim, kThreads>,
         TileCopy<ValueTile, Copied, Config::kValueDim / kPairing, kThreads, Config::kAsync, Config::kValueLoadBytes>>;
  static constexpr bool kStaged = KeyCopy::kStaged || ValueCopy::kStaged;

  DEVICE KeyStream(const AttentionParams& params, const Work& work)
      : params_(params),
        work_(work),
        walker_(params.lists, work.walk),
        live_(live_keys(work)),
        key_rows_(params.k, work.sequence.keys, work.kv_head, live_, params.cache),
        value_rows_(params.v, work.sequence.keys, work.kv_head, live_, params.cache) {
    if constexpr (Config::kKeyLoadBytes < 16) keys_.pieces = {params.key_columns, params.k.column};
    if constexpr (Config::kValueLoadBytes < 16) values_.pieces = {params.value_columns, params.v.column};
  }

  // Each step of the walk is given once and in order, to this or to `pages_of`.
  DEVICE void fetch(KeyTile& keys, ValueTile& values, int step) {
    const int first = walker_.take(step).tile * kKeys;
    keys_.fetch(keys, key_rows_.template from<kKeys>(first));
    fetch_values(values, first, first);
  }

  // The same in parts, of which the first only starts the loads from the block table.
  using Pages = TilePages<kKeys, Config::kPageRun>;
  DEVICE Pages pages_of(int step) { return key_rows_.template pages_from<kKeys>(walker_.take(step).tile * kKeys); }

  DEVICE void fetch_keys(KeyTile& destination, const Pages& pages) { keys_.fetch(destination, key_rows_.from(pages)); }

  DEVICE void fetch_values(ValueTile& destination, const Pages& pages) {
    fetch_values(destination, pages.first, pages);
  }

  // The same a load at a time, where both copies are swept.
  static DEVICE constexpr int loads() { return KeyCopy::kPasses + ValueCopy::kPasses; }
  DEVICE const T* source(int load, const Pages& keys, const Pages& values) const {
    return load < KeyCopy::kPasses ? keys_.source(key_rows_.from(keys), load)
                                   : values_.source(value_rows_.from(values), load - KeyCopy::kPasses);
  }
  DEVICE void start(int load, KeyTile& keys, ValueTile& values, const T* source) const {
    if (load < KeyCopy::kPasses)
      keys_.load(keys, load, source);
    else
      values_.load(values, load - KeyCopy::kPasses, source);
  }

  DEVICE void commit_keys(KeyTile& destination) const { keys_.commit(destination); }
  DEVICE void commit_values(ValueTile& destination) const { values_.commit(destination); }

 private:
  template <class Where>
  DEVICE void fetch_values(ValueTile& destination, int first, const Where& where) {
    if constexpr (Config::kColumnMajorValues)
      values_.fetch(work_.sequence.keys.template token<const T>(params_.v, work_.kv_head, first), params_.v.column,
                    live_ - first);
    else
      values_.fetch(destination, value_rows_.template from<kKeys>(where));
  }

  // A fetch past a split's first tile then reads one row, which the cache has, and so needs no branch round it.
  static DEVICE Range live_keys(const Work& work) {
    const Range live = work.band.live_keys();
    return Config::kLooksAhead && !Config::kListed ? live & Range{work.walk.steps.begin * kKeys, live.end} : live;
  }

  const AttentionParams& params_;
  const Work& work_;
  Walker<Config::kListed> walker_;
  Range live_;
  TokenRows<Stored, Config::kPageRun> key_rows_, value_rows_;
  KeyCopy keys_;
  ValueCopy values_;
};

}  // namespace flash_ck
