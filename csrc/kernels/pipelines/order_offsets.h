// In a deterministic pass, varlen offsets that are out of order could leave a block waiting for one that does not
// exist. So it is given their running maxima, which are the offsets themselves unless the caller is at fault.
#pragma once

#include "arch/arch.h"

namespace flash_ck {

// A thread takes a run of the offsets.
template <class Config>
struct OrderOffsets {
  using Params = OrderOffsetsParams;
  static constexpr int kThreads = kHelperThreads, kOccupancy = 1;
  struct Shared {
    int maxima[kThreads];
  };

  static DEVICE void run(const Params& params, Shared& shared) {
    const u32 length = u32(params.batch) / kThreads + 1, first = thread_index() * length,
              end = min<u32>(first + length, u32(params.batch) + 1);
    const int* const offsets = block_index() ? params.key_offsets : params.query_offsets;
    int most = 0;
    for (u32 i = first; i < end; ++i) most = max(most, offsets[i]);
    shared.maxima[thread_index()] = most;
    block_sync();
    if (first >= end) return;

    most = 0;
    for (int earlier = 0; earlier < thread_index(); ++earlier) most = max(most, shared.maxima[earlier]);
    int* const ordered = block_index() ? params.ordered_keys : params.ordered_queries;
    for (u32 i = first; i < end; ++i) ordered[i] = most = max(most, offsets[i]);
  }
};

}  // namespace flash_ck
