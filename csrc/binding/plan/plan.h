// A call's launches. All are planned, and their kernels loaded, before the first one runs.
#pragma once

#include <variant>
#include <vector>

#include "binding/driver/kernel.h"
#include "binding/plan/calls.h"

namespace flash_ck::binding {

constexpr i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }

struct Gpu {
  int units;  // compute units, or multiprocessors
  int wave_size, xcds;
  i64 l2_bytes;
  i64 max_grid_threads;
  double bytes_per_clock;  // from memory, in a clock of the units; 0 where that is not known
  int spare_units = 0;     // that the call is to leave free, besides `units`
};

// A kernel, with the size of its blocks.
struct Entry {
  std::shared_ptr<Kernel> kernel;
  int threads;
};

// The tensors that a solution may want tensor maps of.
struct Mapped {
  const Tensor *q, *k, *v, *out, *dout, *dq, *dk, *dv;
};

class Plan {
 public:
  explicit Plan(const Gpu& gpu) : gpu(gpu) { launches_.reserve(3); }

  template <class Params>
  void add(const Entry& entry, const Params& params, i64 blocks) {
    check_grid(entry, blocks);
    if (blocks > 0) launches_.emplace_back(entry, blocks, params);
  }
  // For a small kernel that gives each piece of its work to a wave.
  template <class Params>
  void add_waves(const Entry& entry, const Params& params, i64 waves) {
    add(entry, params, ceil_div(waves * gpu.wave_size, entry.threads));
  }
  // A persistent one takes at most so many `units`.
  void add_solution(const Entry& entry, const Tiles& tiles, const AttentionParams& params, i64 items, Mapped mapped,
                    int units);

  void run(Stream stream);

  const Gpu& gpu;

 private:
  struct Launch {
    template <class Params>
    Launch(const Entry& entry, i64 blocks, const Params& params) : entry(entry), blocks(blocks), params(params) {}

    Entry entry;
    i64 blocks;
    std::variant<AttentionParams, HopperParams, CombineParams, AppendParams, BlockTableParams, FillScoresParams,
                 SumScoresParams, BlockScoresParams, OrderOffsetsParams, RefineDeltaParams, SinkGradientParams>
        params;
    std::vector<std::pair<TensorMap HopperParams::*, TensorMapSpec>> maps;
  };

  void check_grid(const Entry& entry, i64 blocks) const;

  std::vector<Launch> launches_;
};

}  // namespace flash_ck::binding
