// Tiles of keys and values on their way into shared memory, from whatever layout they have.
#pragma once

#include "attention/forward_work.h"
#include "tile/widening_copy.h"

namespace flash_ck {

template <class Config>
class KeyStream {
  using Work = ForwardWork<Config>;
  using T = typename Config::Element;
  using Stored = typename Config::CacheElement;
  using Product = Mma<typename Config::Factor, Config::kBlockSize>;
  static constexpr int kThreads = Config::kWaves * kWaveSize, kKeys = Config::kKeys;
  // An fp8 cache that is widened late is copied as if each two of its elements were one factor.
  static constexpr int kPairing = Config::kWidensLate ? 2 : 1;
  using Copied = If<Config::kWidensLate, typename Product::Element, Stored>;

 public:
  // Values that are the keys' leading columns are read from the keys' tile, unless they are fp8 and need an image.
  static constexpr bool kOneTile = Config::kSharedValues && sizeof(T) >= 2;
  static constexpr int kWidth = round_up(Config::kValueDim, 32 * Config::kWavesPerQuery);
  static constexpr int kDepth = round_up(max(Config::kHeadDim, kOneTile* kWidth), max(32, Product::kDepth));
  // Without a transposing read, values get a transposed image, if there is room for its padding.
  static constexpr bool kTransposes =
      Config::kColumnMajorValues || (!Product::kReadsTransposed && (sizeof(T) == 1 || kWidth <= 256));
  using KeyTile = SharedTile<Product, kKeys, kDepth / kPairing>;
  using ValueTile =
      If<kOneTile, KeyTile,
         SharedTile<Product, kKeys, kWidth / kPairing, kTransposes ? Images::kTransposed : Images::kPlain>>;
  using KeyCopy =
      If<Config::kScaledRows, WideningCopy<T, Stored, kKeys, Config::kHeadDim, kThreads, true>,
         TileCopy<KeyTile, Copied, Config::kHeadDim / kPairing, kThreads, Config::kAsync, Config::kKeyLoadBytes>>;
  using ValueCopy =
      If<Config::kColumnMajorValues, ColumnMajorCopy<ValueTile, Stored, Config::kValueDim, kThreads>,
         TileCopy<ValueTile, Copied, Config::kValueDim / kPairing, kThreads, Config::kAsync, Config::kValueLoadBytes>>;
  static constexpr bool kStaged = KeyCopy::kStaged || ValueCopy::kStaged;

  DEVICE KeyStream(const AttentionParams& params, const Work& work) : KeyStream(params, work, params.k, params.v) {}
  // Of tensors that are shaped like those.
  DEVICE KeyStream(const AttentionParams& params, const Work& work, const View& k, const View& v)
      : params_(params),
        work_(work),
        walker_(params.lists, work.walk),
        live_(live_keys(work)),
        key_rows_(k, work.sequence.keys, work.kv_head, live_, params.cache),
        value_rows_(v, work.sequence.keys, work.kv_head, live_, params.cache) {
    if constexpr (Config::kKeyLoadBytes < 16) keys_.pieces = {params.key_columns, params.k.column};
    if constexpr (Config::kValueLoadBytes < 16) values_.pieces = {params.value_columns, params.v.column};
  }

  // Each step of the walk is given once and in order, to this or to `pages_of`.
  DEVICE void fetch(KeyTile& keys, ValueTile& values, int step) {
    const int first = walker_.take(step).tile * kKeys;
    fetch_keys(keys, first, first);
    fetch_values(values, first, first);
  }

  // The same in parts, of which the first only starts the loads from the block table.
  using Pages = TilePages<kKeys, Config::kPageRun>;
  DEVICE Pages pages_of(int step) { return key_rows_.template pages_from<kKeys>(walker_.take(step).tile * kKeys); }

  DEVICE void fetch_keys(KeyTile& destination, const Pages& pages) { fetch_keys(destination, pages.first, pages); }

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
  DEVICE void commit_values(ValueTile& destination) const {
    if constexpr (!kOneTile) values_.commit(destination);
  }

 private:
  using Rows = TokenRows<Stored, Config::kPageRun>;

  // `rows(i, bytes)` of the tile that starts at `first`, which `where` tells again or gives the pages of.
  template <class Where>
  DEVICE auto rows_of(const Rows& rows, int first, const Where& where) const {
    if constexpr (Config::kIndexed) {
      return [&, first](u32 row, u32 bytes) {
        const int key = work_.chosen.position(first + row);
        return advanced(row_or_zeros(rows(key), key != ChosenKeys::kSkipped), bytes);
      };
    } else {
      return rows.template from<kKeys>(where);
    }
  }

  template <class Where>
  DEVICE void fetch_keys(KeyTile& destination, int first, const Where& where) {
    const auto keys = rows_of(key_rows_, first, where), values = rows_of(value_rows_, first, where);
    constexpr u32 kValueBytes = Config::kValueDim * sizeof(Stored);
    if constexpr (!Config::kSharedValues)
      keys_.fetch(destination, keys);
    else if constexpr (Config::kScaledRows || Config::kHeadDim == Config::kValueDim)
      keys_.fetch(destination, values);
    else
      keys_.fetch(destination, [&](u32 row, u32 bytes) {
        return bytes < kValueBytes ? values(row, bytes) : keys(row, bytes - kValueBytes);
      });
  }

  template <class Where>
  DEVICE void fetch_values(ValueTile& destination, int first, const Where& where) {
    if constexpr (Config::kColumnMajorValues)
      values_.fetch(work_.sequence.keys.template token<const T>(params_.v, work_.kv_head, first), params_.v.column,
                    live_ - first);
    else if constexpr (!kOneTile)
      values_.fetch(destination, rows_of(value_rows_, first, where));
  }

  // A fetch past a split's first tile then reads one row, which the cache has, and so needs no branch round it.
  static DEVICE Range live_keys(const Work& work) {
    const Range live = work.wanted_keys();
    if constexpr (!Config::kLooksAhead || Config::kListed || Config::kIndexed) return live;
    return live & Range{work.walk.steps.begin * kKeys, live.end};
  }

  const AttentionParams& params_;
  const Work& work_;
  Walker<Config::kListed> walker_;
  Range live_;
  Rows key_rows_, value_rows_;
  KeyCopy keys_;
  ValueCopy values_;
};

}  // namespace flash_ck
