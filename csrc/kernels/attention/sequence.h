// Where a sequence lies. Dense, varlen, cached and paged calls differ here and nowhere else.
//
// No value in an index tensor leads outside a buffer: each is clamped as it is read.
#pragma once

#include "arch/arch.h"

namespace flash_ck {

// An unsigned index takes half the instructions of a signed one.
template <class T>
DEVICE T* locate(const View& view, u32 batch, u32 head, u32 token = 0) {
  return static_cast<T*>(view.data) + batch * view.batch + head * view.head + token * view.token;
}

// What is to `twin` as `element` is to the view, where the two are laid out alike.
template <class T>
DEVICE T* beside(const T* element, const View& view, T* twin) {
  return twin + (element - static_cast<const T*>(view.data));
}

template <class T>
DEVICE const T* advanced(const T* pointer, u64 bytes) {
  return reinterpret_cast<const T*>(reinterpret_cast<const char*>(pointer) + bytes);
}

// One side of a sequence: `capacity` slots from token `first` of batch entry `entry`, of which `length` are live.
struct Span {
  int entry, first, capacity, length;

  template <class T>
  DEVICE T* token(const View& view, int head, int index = 0) const {
    return locate<T>(view, entry, head, first + index);
  }
};

// Packed tokens that belong to no sequence must be written too, so a varlen batch has two more sequences with nothing
// live: -1, before the first offset, and `batch`, after the last.
DEVICE int boundary(const Sequences& side, int batch, int index) {
  return index < 0 ? 0 : index > batch ? side.tokens : clamp(side.offsets[index], 0, side.tokens);
}

DEVICE int live_length(const Sequences& side, int batch, int index, int most) {
  if (index < 0 || index >= batch) return 0;
  return side.used ? clamp<i64>(i64(side.used[index]) + side.appended, 0, most) : most;
}

DEVICE Span find_span(const Sequences& side, int batch, int index) {
  Span span{clamp(index, 0, max(batch - 1, 0)), 0, side.tokens};
  if (side.offsets) {
    span.entry = 0;
    span.first = boundary(side, batch, index);
    span.capacity = max(boundary(side, batch, index + 1) - span.first, 0);
  }
  span.length = live_length(side, batch, index, span.capacity);
  return span;
}

DEVICE Span without_padding(const Span& span, const Cache& cache, int index) {
  const int padding = cache.leftpad ? clamp(cache.leftpad[index], 0, span.length) : 0;
  return {span.entry, span.first + padding, span.capacity - padding, span.length - padding};
}

// With pages, `entry` is a row of the block table, and `first` counts slots along that row.
template <bool kPaged, bool kPaddedPages>
DEVICE Span find_keys(const Sequences& keys, const Cache& cache, int batch, int index) {
  if (index < 0 || index >= batch) return kPaged ? Span{} : find_span(keys, batch, index);
  if constexpr (kPaged) {
    const int most =
        keys.offsets ? clamp<i64>(i64(keys.offsets[index + 1]) - keys.offsets[index], 0, keys.tokens) : keys.tokens;
    const Span span{index, 0, keys.tokens, live_length(keys, batch, index, most)};
    return kPaddedPages ? without_padding(span, cache, index) : span;
  } else {
    Span span = find_span(keys, batch, index);
    if (cache.entries) span.entry = clamp(cache.entries[index], 0, cache.entry_count - 1);
    return without_padding(span, cache, index);
  }
}

struct Sequence {
  int batch;  // always a real entry, for whatever is indexed by it
  Span queries, keys;
};

template <bool kPaged, bool kPaddedPages = true>
DEVICE Sequence find_sequence(const AttentionParams& params, int index) {
  const Sequences &queries = params.queries, &keys = params.keys;
  // Testing for each index tensor in turn takes a hundred instructions, which a small block would feel.
  const u64 index_tensors = u64(queries.offsets) | u64(queries.used) | u64(keys.offsets) | u64(keys.used) |
                            u64(params.cache.leftpad) | u64(params.cache.entries);
  if (!kPaged && !index_tensors && u32(index) < u32(params.batch))
    return {index, {index, 0, queries.tokens, queries.tokens}, {index, 0, keys.tokens, keys.tokens}};
  return {clamp(index, 0, params.batch - 1), find_span(queries, params.batch, index),
          find_keys<kPaged, kPaddedPages>(keys, params.cache, params.batch, index)};
}

// The page that holds a key, as the table gives it, and the key's slot there.
struct PageSlot {
  int page;
  u32 slot;
};

DEVICE PageSlot find_page(const Cache& cache, int entry, u32 key) {
  const u32 index = key / cache.page_size;
  return {locate<const int>(cache.block_table, entry, 0)[index], key - index * cache.page_size};
}

struct PageEntry {
  int page;
  u32 first_token;  // it wraps below 0 where the page begins with padding
};

// A tile's first token, and the page of each of its runs.
template <int kRows, int kPageRun>
struct TilePages {
  int first;
  PageEntry runs[kPageRun > 1 ? kRows / max(kPageRun, 1) : 1];
};

// The rows of one head of a sequence. A token outside `live` gives the nearest live row in its place: the mask gives
// that row no weight, and so dead memory, which may hold NaN, is never read.
//
// With pages, kPageRun divides their size, and so the rows of each such run need one look at the table between them.
// Left padding would put a run across two pages, so only runs of one row may have any.
template <class T, int kPageRun = 0>
class TokenRows {
 public:
  DEVICE TokenRows(const View& view, const Span& span, int head, Range live, const Cache& cache = {})
      : origin_(kPageRun ? locate<const T>(view, 0, head) : span.token<const T>(view, head)),
        token_bytes_(view.token * sizeof(T)),
        page_stride_(view.batch),
        entry_(span.entry),
        padding_(kPageRun == 1 ? span.first : 0),
        live_(live),
        cache_(cache) {}

  DEVICE const T* operator()(int token, u32 bytes = 0) const {
    const u32 live = nearest_live(token);
    return at(page_of(look_up(live)), live, bytes);
  }

  // Starts the loads from the table for the tile whose first token this is. Nothing waits for them until `from`.
  template <int kRows>
  DEVICE TilePages<kRows, kPageRun> pages_from(int first) const {
    TilePages<kRows, kPageRun> tile{first};
    if constexpr (kPageRun > 1) {
      UNROLL
      for (int i = 0; i < kRows / kPageRun; ++i) tile.runs[i] = look_up(nearest_live(first + i * kPageRun));
    }
    return tile;
  }

  // `rows(i, bytes)` of such a tile, or of the one that starts at token `first`.
  template <int kRows>
  DEVICE auto from(const TilePages<kRows, kPageRun>& tile) const {
    return rows_of<kRows>(tile.first, [&](int i) { return tile.runs[i]; });
  }
  template <int kRows>
  DEVICE auto from(int first) const {
    return rows_of<kRows>(first, [&](int i) { return look_up(nearest_live(first + i * kPageRun)); });
  }

 private:
  // Without pages, the sequence is one.
  struct Page {
    const T* origin;
    u32 first_token;
  };

  template <int kRows, class Run>
  DEVICE auto rows_of(int first, Run run) const {
    if constexpr (kPageRun > 1) {
      static_assert(kRows % kPageRun == 0);
      Page pages[kRows / kPageRun];
      UNROLL
      for (int i = 0; i < kRows / kPageRun; ++i) pages[i] = page_of(run(i));
      return [this, first, pages](u32 row, u32 bytes) {
        Page page = pages[0];
        UNROLL
        for (int i = 1; i < kRows / kPageRun; ++i) {
          const Page later = pages[i];  // read either way, or the compiler would index the array, in scratch memory
          if (row >= i * kPageRun) page = later;
        }
        return at(page, nearest_live(first + row), bytes);
      };
    } else {
      return [this, first](u32 row, u32 bytes) { return (*this)(first + row, bytes); };
    }
  }

  DEVICE u32 nearest_live(int token) const { return clamp(token, live_.begin, live_.end - 1); }

  DEVICE PageEntry look_up(u32 token) const {
    if constexpr (kPageRun == 0) return {};
    const PageSlot found = find_page(cache_, entry_, padding_ + token);
    return {found.page, token - found.slot};
  }

  DEVICE Page page_of(PageEntry entry) const {
    if constexpr (kPageRun == 0) return {origin_, 0};
    return {origin_ + min<u32>(entry.page, cache_.entry_count - 1) * page_stride_, entry.first_token};
  }

  // The bytes go in first, which keeps that sum out of the loops.
  DEVICE const T* at(Page page, u32 token, u32 bytes) const {
    return advanced(advanced(page.origin, bytes), u64(token - page.first_token) * token_bytes_);
  }

  const T* origin_;
  u32 token_bytes_;  // the host sees that it fits, so that an address is one multiply-add
  i64 page_stride_;
  int entry_, padding_;
  Range live_;
  Cache cache_;
};

}  // namespace flash_ck
