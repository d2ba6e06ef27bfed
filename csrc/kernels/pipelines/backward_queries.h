// What the backward pass does for each query, before its products and after them.
#pragma once

#include "attention/score.h"
#include "attention/softmax.h"
#include "pipelines/workspace.h"

namespace flash_ck {

// These work in two steps: `fetch` starts the loads, and the other ends them.

// A few lanes multiply one query's out by its dout.
template <class Config>
class OutputProduct {
  using T = typename Config::Element;

 public:
  static constexpr int kLanes = Config::kValueDim * sizeof(T) <= 64 ? 4 : 8;  // a row, or 128 bytes of it, a load

  DEVICE void fetch(const AttentionParams& params, const Span& span, int head, int query) {
    *this = {};
    if (query >= span.length) return;
    UNROLL
    for (int i = 0; i < kCells; ++i) {
      const int column = (i * kLanes + thread_index() % kLanes) * kWidth;
      if (column >= Config::kValueDim) break;
      out_[i] = *reinterpret_cast<const Words<4>*>(span.token<const T>(params.out, head, query) + column);
      dout_[i] = *reinterpret_cast<const Words<4>*>(span.token<const T>(params.dout, head, query) + column);
    }
  }

  DEVICE float sum() const {
    float dot = 0;
    UNROLL
    for (int i = 0; i < kWidth * kCells; ++i)
      dot = fused(element_of<T>(out_[i / kWidth], i % kWidth), element_of<T>(dout_[i / kWidth], i % kWidth), dot);
    return sum_lanes<kLanes>(dot);
  }

 private:
  static constexpr int kWidth = 16 / sizeof(T), kCells = ceil_div(Config::kValueDim, kWidth* kLanes);

  Words<4> out_[kCells] = {}, dout_[kCells] = {};
};

// One lane makes the query's statistics of that.
template <class Config>
class QueryLse {
 public:
  DEVICE void fetch(const AttentionParams& params, const Span& span, int head, int query) {
    *this = {};
    if (params.delta.data && query < span.capacity) stored_delta_ = span.token<float>(params.delta, head, query);
    if (query >= span.length) return;
    const float* lse = span.token<const float>(params.lse, head, query);
    lse_ = {*lse, params.lse_remainder ? *beside(lse, params.lse, params.lse_remainder) : 0};
    if (params.dlse.data) dlse_ = *span.token<const float>(params.dlse, head, query);
  }

  DEVICE void commit(const AttentionParams& params, float product, Statistics<Config>& statistics, int row) const {
    const bool blind = magnitude(lse_.value) == kInfinity;
    const float lse = blind ? kInfinity : lse_.value, delta = blind ? 0 : product - dlse_;
    statistics.base[row] = is_large(lse) ? lse : 0;
    statistics.shift[row] = (is_large(lse) ? lse_.remainder : lse) * -kLog2e;
    statistics.delta[row] = delta;
    if constexpr (Config::kFoldsStatistics)
      statistics.addends[row] =
          Addends::of(is_large(lse) || is_unusual(params.scale) ? 0 : -lse / params.scale, -delta);
    if (stored_delta_) *stored_delta_ = delta;
  }

 private:
  Lse lse_;
  float dlse_ = 0;
  float* stored_delta_ = nullptr;
};

// Both, by the same lanes.
template <class Config>
class QueryStatistics {
 public:
  static constexpr int kLanes = OutputProduct<Config>::kLanes;

  DEVICE void fetch(const AttentionParams& params, const Span& span, int head, int query) {
    lse_.fetch(params, span, head, query);
    product_.fetch(params, span, head, query);
  }
  DEVICE void commit(const AttentionParams& params, Statistics<Config>& statistics, int row) const {
    const float product = product_.sum();
    if (thread_index() % kLanes == 0) lse_.commit(params, product, statistics, row);
  }

 private:
  OutputProduct<Config> product_;
  QueryLse<Config> lse_;
};

// Scales a wave's part of the sums, and rounds it into dq.
template <class Config, class Part>
DEVICE void store_dq(const AttentionParams& params, const Span& span, int head, int first_query, int column, Part dq) {
  using T = typename Config::Element;
  auto query = [&](int r) { return first_query + Part::lane_row() + Part::row_offset(r); };
  dq.update([&](float x, int r, int) { return query(r) < span.length ? x * params.scale : 0; });
  T* const first = span.token<T>(params.dq, head) + column;
  store_rows<T>(dq, Config::kHeadDim - column,
                [&](int r) { return query(r) < span.capacity ? first + u32(query(r)) * params.dq.token : nullptr; });
}

}  // namespace flash_ck
