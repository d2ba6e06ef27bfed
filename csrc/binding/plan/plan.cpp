#include "binding/plan/plan.h"

#include <stdexcept>

namespace flash_ck::binding {
namespace {

// The driver would only say "invalid argument". TMA's other rules hold for every tensor that conforms.
TensorMapSpec spec_of(const Tensor& tensor, const Box& box) {
  TensorMapSpec spec{reinterpret_cast<Address>(tensor.data), tensor.itemsize, {}, {}, box};
  for (int axis = 0; axis < 4; ++axis) spec.sizes[axis] = tensor.size(-1 - axis);
  for (int axis = 0; axis < 3; ++axis) {
    spec.byte_strides[axis] = tensor.stride(-2 - axis) * tensor.itemsize;
    if (spec.byte_strides[axis] >> 40) throw std::invalid_argument("a tensor's strides must be below 2^40 bytes");
  }
  return spec;
}

}  // namespace

void Plan::check_grid(const Entry& entry, i64 blocks) const {
  const i64 most = std::min<i64>(gpu.max_grid_threads / entry.threads, kUnlimited);
  if (blocks > most)
    throw std::invalid_argument("batch x heads x tiles must be at most " + std::to_string(most) +
                                " for one call, got " + std::to_string(blocks));
}

void Plan::add_solution(const Entry& entry, const Tiles& tiles, const AttentionParams& params, i64 items, Mapped mapped,
                        int units) {
  check_grid(entry, items);
  if (items == 0) return;
  // A kernel without tensor maps reads only the beginning of these parameters.
  Launch& launch =
      launches_.emplace_back(entry, tiles.persistent ? std::min<i64>(items, units) : items, HopperParams{params});
  std::get<HopperParams>(launch.params).attention.work_items = items;
  if (tiles.k_box) launch.maps.reserve(6);
  auto map = [&](TensorMap HopperParams::* member, const std::optional<Box>& box, const Tensor* tensor) {
    // An empty tensor is never loaded, and has no valid map.
    if (box && tensor && *tensor && !tensor->empty()) launch.maps.emplace_back(member, spec_of(*tensor, *box));
  };
  map(&HopperParams::q, tiles.q_box, mapped.q);
  map(&HopperParams::k, tiles.k_box, mapped.k);
  map(&HopperParams::v, tiles.v_box, mapped.v);
  map(&HopperParams::out, tiles.out_box, mapped.out);
  map(&HopperParams::dout, tiles.dout_box, mapped.dout);
  map(&HopperParams::dq, tiles.q_box, mapped.dq);
  std::optional<Box> gradient_box = tiles.k_box;  // a tangent is loaded like its keys or values
  if (gradient_box && params.stages_gradients) (*gradient_box)[2] = kStoredRows;
  map(&HopperParams::dk, gradient_box, mapped.dk);
  map(&HopperParams::dv, gradient_box, mapped.dv);
}

void Plan::run(Stream stream) {
  if (launches_.empty()) return;
  const Kernel& any = *launches_[0].entry.kernel;
  const Finally restore_device([&any, entered = any.enter()] { any.leave(entered); });
  for (Launch& launch : launches_) {
    Kernel& kernel = *launch.entry.kernel;
    if (auto* params = std::get_if<HopperParams>(&launch.params)) {
      for (const auto& [member, spec] : launch.maps) params->*member = kernel.encode(spec);
      if (params->attention.work_items > launch.blocks || params->attention.start == kBeside)
        params->attention.counter_slot = kernel.counter_slot(stream);
    }
    std::visit([&](auto& params) { kernel.launch(&params, launch.blocks, launch.entry.threads, stream); },
               launch.params);
  }
}

}  // namespace flash_ck::binding
