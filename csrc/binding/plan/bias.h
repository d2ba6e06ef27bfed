// Plans what a bias and its gradient need on either side of a pass.
#pragma once

#include "binding/plan/planners.h"

namespace flash_ck::binding {

// Whether the bias is read so often that it pays to copy it into blocks first.
bool blocks_bias(const Attention& call, bool sums_dbias, const Gpu& gpu);

// Whether some of the gradient's elements serve several scores.
bool is_broadcast(const Attention& call, const Tensor& dbias);

class BiasPlanner {
 public:
  // A backward pass gives `dbias`, even if that is absent.
  BiasPlanner(Plan& plan, Supplier& supplier, const Attention& call, const Tiles& tiles, const Kernels& kernels,
              const Tensor* dbias = nullptr)
      : plan_(plan), supplier_(supplier), call_(call), tiles_(tiles), kernels_(kernels), dbias_(dbias) {}

  // Also points the call's parameters at what the pass is to read and to add to.
  void before();
  void after();

 private:
  // How the pass makes the gradient: in its place; by atomics into fp32 sums; or as a term for each score.
  enum Way { kNoGradient, kStored, kAdded, kStoredAndSummed };

  void copy_into_blocks();
  void launch_blocks(const View& matrix, const View& blocks);
  void sum_terms();
  void round(const View& sums, int copies);
  void* allocate(const ScoreShape& shape, i64 bytes_each) {
    return supplier_.workspaces({rows_of(shape) * shape.keys * bytes_each})[0];
  }

  Plan& plan_;
  Supplier& supplier_;
  const Attention& call_;
  const Tiles& tiles_;
  const Kernels& kernels_;
  const Tensor* dbias_;
  const Way way_ = !dbias_ || !*dbias_             ? kNoGradient
                   : !is_broadcast(call_, *dbias_) ? kStored
                   : tiles_.deterministic          ? kStoredAndSummed
                                                   : kAdded;
  BlockScoresParams blocked_{};
};

}  // namespace flash_ck::binding
