// How to share out the backward pass's work, by a model of its cost.
#pragma once

#include "binding/plan/planners.h"

namespace flash_ck::binding {

// A block sums dk and dv over a KV head's query heads and over their queries. Where that leaves too few blocks, one
// that ends long after the rest, or more heads in flight than the L2 holds, several share that work out: by heads as
// far as they divide, and then by queries.
struct Sharing {
  int splits;
  Sweeps sweeps;
  int copies;  // of dk and dv in fp32: one for each split, or one that all add to
};
Sharing choose_sharing(const Attention& call, const Tiles& tiles, const Gpu& gpu);

// The kernels on either side of the main one wait for memory, so most of their work is best done beside it, on a few
// units. The first hands its units on to the last and to the main kernel.
struct Overlap {
  int preparing_units, finishing_units;
  int prepared_first;  // the tiles that the whole GPU prepares, for the main kernel to start on
  int dense_count;     // as in TileLists. Under a sparser mask, the whole GPU prepares all of them
};
std::optional<Overlap> choose_overlap(const Attention& call, const Tiles& tiles, const Sharing& sharing,
                                      const Gpu& gpu);

// The keys of all heads, and the bytes of one such copy.
i64 key_rows(const Sizes& sizes);
i64 copy_bytes(const Attention& call);

}  // namespace flash_ck::binding
