// Plans what a bias and its gradient need on either side of a pass.
#pragma once

#include "binding/plan/planners.h"

namespace flash_ck::binding {

// Whether the bias is read so often that it pays to copy it into blocks first. `dbias` may be absent.
bool blocks_bias(const Attention& call, const Tensor& dbias, const Gpu& gpu);

// Whether some of the gradient's elements serve several scores.
bool is_summed(const Attention& call, const Tensor& dbias);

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
  void copy_into_blocks();
  void launch_blocks(const View& matrix, const View& blocks);
  void launch_fill(const View& out, const View& sums, i64 keys);
  bool has_dbias() const { return dbias_ && *dbias_; }
  bool has_sums() const { return has_dbias() && is_summed(call_, *dbias_); }

  Plan& plan_;
  Supplier& supplier_;
  const Attention& call_;
  const Tiles& tiles_;
  const Kernels& kernels_;
  const Tensor* dbias_;
  BlockScoresParams blocked_{};
};

}  // namespace flash_ck::binding
