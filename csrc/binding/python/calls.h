// From Python's calls to the planners'.
#pragma once

#include <functional>

#include "binding/plan/calls.h"
#include "binding/python/record.h"
#include "fields.h"

namespace flash_ck::binding {

#define TENSOR(name) .name = record.tensor<#name>()
#define NUMBER(name, Type) .name = record.number<#name, Type>()

inline Attention attention_of(const Record<Attention>& record, AttentionParams& params) {
  return {TENSOR(q),
          TENSOR(k),
          TENSOR(v),
          TENSOR(cu_seqlens_q),
          TENSOR(cu_seqlens_k),
          TENSOR(seqused_q),
          TENSOR(seqused_k),
          TENSOR(leftpad_k),
          TENSOR(cache_batch_idx),
          TENSOR(block_table),
          TENSOR(rng_state),
          TENSOR(bias),
          TENSOR(attn_mask),
          TENSOR(indices),
          NUMBER(max_seqlen_q, i64),
          NUMBER(max_seqlen_k, i64),
          NUMBER(num_splits, i64),
          NUMBER(dropout_p, double),
          .params = params};
}

inline Gradients gradients_of(const Record<Gradients>& record) {
  return {TENSOR(out), TENSOR(lse), TENSOR(dout),  TENSOR(dlse),  TENSOR(dq),
          TENSOR(dk),  TENSOR(dv),  TENSOR(dbias), TENSOR(delta), NUMBER(deterministic, bool)};
}

inline Append append_of(const Record<Append>& record) {
  return {TENSOR(k_cache),
          TENSOR(v_cache),
          TENSOR(k),
          TENSOR(v),
          TENSOR(cache_seqlens),
          TENSOR(cache_batch_idx),
          TENSOR(block_table),
          TENSOR(k_descale),
          TENSOR(v_descale),
          TENSOR(rotary_cos),
          TENSOR(rotary_sin),
          TENSOR(q),
          TENSOR(cu_seqlens_q),
          TENSOR(cu_seqlens_k_new),
          TENSOR(rotary_seqlens),
          TENSOR(slot_mapping),
          TENSOR(ends),
          NUMBER(queries_advance, bool)};
}

#undef TENSOR
#undef NUMBER

// A field of the call goes into the parameter of the same name, if that is a number, a PerHead or a PerScore. So a new
// feature needs no line in the binding.
using Copy = std::function<void(Record<Attention>&, AttentionParams&)>;

inline std::vector<Copy> copies_by_name(py::handle call) {
  std::vector<Copy> copies;
  for_each_member<AttentionParams>([&]<class T>(const char* name, T AttentionParams::* member) {
    const int i = find_field(call, name);
    if constexpr (std::is_arithmetic_v<T> || std::is_same_v<T, PerHead> || std::is_same_v<T, PerScore>) {
      if (i < 0) return;
      copies.push_back([=](Record<Attention>& record, AttentionParams& params) {
        if (record.at(i).is_none()) return;
        if constexpr (std::is_same_v<T, PerHead>)
          params.*member = record.tensor_at(i).by_head();
        else if constexpr (std::is_same_v<T, PerScore>)
          params.*member = record.tensor_at(i).by_score();
        else
          params.*member = record.at(i).cast<T>();
      });
    }
  });
  return copies;
}

template <class Read>
void fill_features(Record<Attention>& record, AttentionParams& params, Read read) {
  static const std::vector<Copy> copies = copies_by_name(record.object());
  for (const Copy& copy : copies) copy(record, params);
  params.bottom_right = record.get<"diagonal">().is_none();
  params.keys.appended = record.number<"appended", int>();

  const auto captured = py::reinterpret_borrow<py::sequence>(record.get<"captured">());
  for (std::size_t i = 0; i < std::min<std::size_t>(captured.size(), Captured::kMaxTensors); ++i) {
    const Tensor tensor = read(py::object(captured[i]));
    const int axes = std::min(tensor.rank, Captured::kMaxAxes);
    params.captured[i].data = tensor.data;
    std::copy_n(tensor.sizes, axes, params.captured[i].sizes);
    std::copy_n(tensor.strides, axes, params.captured[i].strides);
  }
}

}  // namespace flash_ck::binding
