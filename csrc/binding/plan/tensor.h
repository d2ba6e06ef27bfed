// A tensor as the planners see it, and the ways in which kernels can read it.
#pragma once

#include <algorithm>
#include <cstdint>

#include "params.h"

namespace flash_ck::binding {

struct Tensor {
  static constexpr int kMaxAxes = 5;

  void* data;
  int rank = -1;  // of a tensor that is absent
  int itemsize;
  i64 dtype, device;  // only to be compared
  i64 sizes[kMaxAxes], strides[kMaxAxes];

  explicit operator bool() const { return rank >= 0; }

  // Axes count from the end, -1 being the last. One that is missing or of size 1 is broadcast.
  i64 size(int axis) const { return rank + axis < 0 ? 1 : sizes[rank + axis]; }
  i64 stride(int axis) const { return size(axis) > 1 ? strides[rank + axis] : 0; }
  bool empty() const { return std::count(sizes, sizes + rank, 0) > 0; }

  template <class T>
  T* pointer() const {
    return *this ? static_cast<T*>(data) : nullptr;
  }

  // (split, batch, token, head, column), as q is.
  View by_token() const { return {pointer<void>(), stride(-4), stride(-2), stride(-3), stride(-1), stride(-5)}; }
  // (split, batch, head, token), as the LSE is.
  View by_query() const { return {pointer<void>(), stride(-3), stride(-2), stride(-1), 0, stride(-4)}; }
  PerScore by_score() const { return {{pointer<void>(), stride(-4), stride(-3), stride(-2), stride(-1)}}; }
  PerHead by_head() const { return {{pointer<void>(), stride(-2), stride(-1)}}; }

  void drop_leading_columns(i64 columns) {
    data = static_cast<char*>(data) + columns * stride(-1) * itemsize;
    sizes[rank - 1] -= columns;
  }

  bool has_contiguous_rows() const { return size(-1) <= 1 || stride(-1) == 1; }

  // The largest power of two, up to `most`, that every row's address and length in bytes are multiples of.
  int row_alignment(int most) const {
    std::uint64_t bits = size(-1);
    for (int axis = -rank; axis < -1; ++axis) bits |= stride(axis);
    bits = bits * itemsize | reinterpret_cast<std::uintptr_t>(data) | most;
    return bits & -bits;
  }
};

constexpr int kCellBytes = 16;

// The kernels multiply a token's index by a 32-bit stride.
inline bool is_near(const Tensor& rows) { return rows.stride(-3) * rows.itemsize < i64{1} << 32; }

// How much of a row one load can take, or 0 if the kernels cannot read it in place at all.
inline int load_bytes(const Tensor& rows) {
  const int most = rows.size(-1) % 8 ? kCellBytes / 2 : kCellBytes;  // head dims go in eights, which is two fp32 cells
  return !is_near(rows) ? 0 : rows.has_contiguous_rows() ? rows.row_alignment(most) : rows.itemsize;
}

// Whether values are contiguous along the tokens, in a form that the portable pipeline transposes.
inline bool is_column_major(const Tensor& values) {
  return values.itemsize == 2 && values.stride(-3) == 1 && !values.has_contiguous_rows() && values.size(-1) % 8 == 0;
}

// Whether a bias or mask has contiguous rows of whole, aligned runs of 8 elements. No lane loads more at once.
inline bool has_aligned_runs(const Tensor& pairwise) {
  if (!pairwise) return true;
  Tensor from_zero = pairwise;
  from_zero.data = nullptr;
  const int run_bytes = 8 * pairwise.itemsize;
  return pairwise.stride(-1) == 1 && from_zero.row_alignment(run_bytes) == run_bytes &&
         pairwise.row_alignment(kCellBytes) >= std::min(kCellBytes, run_bytes);
}

// Whether each is absent, or has contiguous rows of int32.
inline bool are_indices(const auto&... tensors) {
  return ((!tensors || (tensors.itemsize == 4 && tensors.has_contiguous_rows())) && ...);
}

// Whether values are a view of the keys' leading columns, and both have rows of whole cells.
inline bool are_leading_columns(const Tensor& values, const Tensor& keys) {
  for (int axis = -keys.rank; axis < -1; ++axis) {
    if (values.stride(axis) != keys.stride(axis)) return false;
  }
  return values.data == keys.data && values.size(-1) <= keys.size(-1) && load_bytes(values) == kCellBytes &&
         load_bytes(keys) == kCellBytes;
}

}  // namespace flash_ck::binding
