// Plans the making of a mask's lists.
#include "binding/plan/planners.h"

namespace flash_ck::binding {
namespace {

// Lists take a word for each tile of the whole matrix. They may take this much, or as much as q, k and v do.
constexpr i64 kListBytes = 1 << 30;
// The bits may take this much, or half as much as q, or as much as they would for all of `attn_mask`.
constexpr i64 kBitBytes = 16 << 20;
constexpr i64 kShortRow = 16;  // in tiles

// Those that a broadcast does not repeat.
i64 elements(const Tensor& tensor) {
  i64 count = bool(tensor);
  for (int axis = -tensor.rank; axis < 0; ++axis) count *= tensor.stride(axis) ? tensor.size(axis) : 1;
  return count;
}

}  // namespace

void plan_lists(Plan& plan, Supplier& supplier, const Attention& call, const Tiles& tiles, const Entry& lister,
                bool backward) {
  const Listing& listing = *tiles.listing;
  const Tensor& mask = call.attn_mask;
  Sizes sizes = call.sizes();
  const bool ragged = call.cu_seqlens_q || call.cu_seqlens_k || call.seqused_q || call.seqused_k || call.leftpad_k;
  if (!ragged && !listing.reads_batch && mask.stride(-4) == 0) sizes.batch = 1;
  const i64 planes = listing.reads_head || mask.stride(-3) != 0 ? sizes.heads / tiles.packed_heads : 1;
  const i64 query_tiles = planes * sizes.query_slots(tiles.queries), key_tiles = planes * sizes.key_slots(tiles.keys);
  const i64 rows = backward ? key_tiles : query_tiles, columns = backward ? query_tiles : key_tiles;
  const i64 capacity = backward ? ceil_div(call.longest_q(), tiles.queries) : ceil_div(call.longest_k(), tiles.keys);
  const i64 words = rows * list_words(capacity);

  TileLists& lists = call.params.lists = {};
  const i64 q_bytes = elements(call.q) * call.q.itemsize;
  const i64 most_bytes = std::max(kListBytes, q_bytes + (elements(call.k) + elements(call.v)) * call.k.itemsize);
  if (rows == 0 || capacity == 0 || capacity > kMaxListCapacity || 4 * words > most_bytes ||
      words + columns > kUnlimited)
    return;

  // Enough blocks to fill the GPU, each with several tiles to test. A row that has one to itself is done in one launch.
  const bool short_rows = capacity <= kShortRow && 2 * rows >= plan.gpu.units;
  const i64 parts =
      short_rows ? 1 : std::clamp<i64>(ceil_div(i64{plan.gpu.units} * 1024, rows * lister.threads), 1, capacity);
  const i64 tile_bytes = lister.threads * mask_bytes(listing.tile_scores / lister.threads);
  const i64 budget = std::max({kBitBytes, q_bytes / 2, elements(mask) * tile_bytes / listing.tile_scores * 9 / 8});
  const i64 slots = std::min({ceil_div(capacity, parts) * parts, budget / (rows * tile_bytes), i64{kMaxBitSlots}});
  const i64 turns = tiles.deterministic ? rows * capacity : 0;
  const auto [entries, bits, extremes] =
      supplier.workspaces({4 * (words + turns), std::max<i64>(rows * slots, 1) * tile_bytes,
                           (rows + columns) * listing.terms * i64{sizeof(Extremes)}});
  lists = {.entries = static_cast<int*>(entries),
           .bits = bits,
           .turns = static_cast<int*>(entries) + words,
           .extremes = static_cast<Extremes*>(extremes),
           .capacity = int(capacity),
           .slots = int(slots),
           .batch = int(sizes.batch),
           .planes = int(planes),
           .rows = int(rows),
           .columns = int(columns),
           .parts = int(parts)};

  auto launch = [&](ListerStage stage, i64 threads) {
    lists.stage = stage;
    plan.add(lister, call.params, ceil_div(threads, lister.threads));
  };
  if (listing.terms > 0) launch(kFindExtremes, (rows + columns) * plan.gpu.wave_size);
  if (parts == 1 && !tiles.deterministic) return launch(kClassifyAndCompact, rows * lister.threads);
  launch(kClassify, rows * parts * lister.threads);
  if (tiles.deterministic) launch(kCountTurns, columns * plan.gpu.wave_size);
  launch(kCompact, rows * plan.gpu.wave_size);
}

}  // namespace flash_ck::binding
