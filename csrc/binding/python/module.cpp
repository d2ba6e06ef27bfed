// flash_ck._C, which flash_ck/_C.pyi documents.
#include <pybind11/stl.h>

#include <cstdlib>

#include "binding/driver/driver.h"
#include "binding/python/constructor.h"
#include "binding/python/launcher.h"
#include "binding/python/layout.h"
#include "binding/python/verdicts.h"

namespace flash_ck::binding {
namespace {

using namespace py::literals;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

template <class T, class... Base>
using Class = py::class_<T, Base..., std::shared_ptr<T>>;

void bind_drivers(py::module_& module) {
  Class<Kernel>(module, "Kernel")
      .def("launch",
           [](Kernel& kernel, std::string params, unsigned blocks, unsigned threads, Address stream) {
             const Finally restore_device([&kernel, entered = kernel.enter()] { kernel.leave(entered); });
             kernel.launch(params.data(), blocks, threads, reinterpret_cast<Stream>(stream));
           })
      .def("counter_slot", [](Kernel& kernel, Address stream) { return kernel.counter_slot(Stream(stream)); });
  module.def("simulated_kernel", [](const py::object& path) {
    return simulated_kernel(py::module_::import("os").attr("fsencode")(path).cast<std::string>());
  });

  Class<Driver>(module, "Driver")
      .def("load", &Driver::load, "code"_a, "name"_a, "device"_a, "shared_bytes"_a, "pdl"_a = false, WithoutGil());
  Class<CudaDriver, Driver>(module, "CudaDriver").def(py::init<std::string>());
  Class<HipDriver, Driver>(module, "HipDriver")
      .def(py::init<std::string>())
      .def("register_host", &HipDriver::register_host, WithoutGil())
      .def("unregister_host", &HipDriver::unregister_host, WithoutGil())
      .def("synchronize", &HipDriver::synchronize, WithoutGil())
      .def("device_info", &HipDriver::device_info);
}

void bind_arithmetic(py::module_& module) {
  module.attr("COUNTER_SLOTS") = kCounterSlots;
  module.attr("HELPER_THREADS") = kHelperThreads;
  module.attr("PREPARING_WAVES") = kPreparingWaves;
  module.attr("COMBINE_COLUMNS") = kCombineColumns;
  module.attr("SUBNORMAL_GAIN") = kSubnormalGain;
  module.attr("SHORT_KEYS") = kShortKeys;
  module.attr("NARROW_HEAD_DIM") = kNarrowHeadDim;
  module.attr("MAX_SPLITS") = kMaxSplits;
  module.attr("MAX_TOKENS") = kMaxTokens;
  module.attr("MAX_SEQUENCE_HEADS") = kMaxSequenceHeads;
  module.def("layout", [](const std::string& name) {
    const auto [defaults, fields] = layout(name);
    return py::make_tuple(py::bytes(defaults), fields);
  });
  module.def("query_class", &query_class).def("key_class", &key_class).def("choose_splits", &choose_splits);

  py::class_<Sizes>(module, "Sizes")
      .def(py::init<i64, i64, i64, i64, i64, bool, bool>(), "batch"_a, "heads"_a, "kv_heads"_a, "queries"_a, "keys"_a,
           "packed_queries"_a, "packed_keys"_a)
      .def("query_slots", &Sizes::query_slots)
      .def("key_slots", &Sizes::key_slots);
  py::class_<Listing>(module, "Listing")
      .def(py::init<int, int, bool, bool>(), "tile_scores"_a, "terms"_a = 0, "reads_batch"_a = false,
           "reads_head"_a = false);
  using MaybeBox = std::optional<Box>;
  py::class_<Tiles>(module, "Tiles")
      .def(py::init<int, int, int, int, int, int, int, bool, bool, bool, bool, bool, int, std::optional<Listing>,
                    MaybeBox, MaybeBox, MaybeBox, MaybeBox, MaybeBox>(),
           "queries"_a, "keys"_a, "packed_heads"_a, "head_dim"_a, "dq_columns"_a, "stages"_a, "resident_blocks"_a,
           "few_queries"_a, "persistent"_a, "folds_statistics"_a, "deterministic"_a, "whole"_a, "bias_block"_a,
           "listing"_a, "q"_a = py::none(), "k"_a = py::none(), "v"_a = py::none(), "out"_a = py::none(),
           "dout"_a = py::none())
      .def("query_tiles", &Tiles::query_tiles)
      .def("key_tiles", &Tiles::key_tiles)
      .def("backward_workspaces", &Tiles::backward_workspaces);
}

void bind_calls(py::module_& module) {
  module.def("with_native_constructor", &with_native_constructor);
  module.def("getenv", [](const char* name) -> const char* { return std::getenv(name); });
  module.def("load_bytes", [](py::handle rows) { return load_bytes(read_tensor(rows)); });
  module.def("is_column_major", [](py::handle values) { return is_column_major(read_tensor(values)); });

  py::class_<Gpu>(module, "Gpu")
      .def(py::init<int, int, int, i64, i64, double>(), "units"_a, "wave_size"_a, "xcds"_a, "l2_bytes"_a,
           "max_grid_threads"_a, "bytes_per_clock"_a);
  py::class_<Launcher>(module, "Launcher")
      .def(py::init<Gpu, py::object, py::object, py::object, py::object>(), "gpu"_a, "catalogue"_a, "stream"_a,
           "allocate"_a, "address_of"_a = py::none())
      .def("forward", &Launcher::forward)
      .def("backward", &Launcher::backward)
      .def("jvp", &Launcher::jvp)
      .def("append", &Launcher::append)
      .def("combine", &Launcher::combine)
      .def("fill", &Launcher::fill)
      .def("refine_delta", &Launcher::refine_delta)
      .def("sink_gradient", &Launcher::sink_gradient)
      .def("block_table", &Launcher::block_table);
  module.def("forget_choices", [] { ++Launcher::generation; });
  module.def("separate_workspaces", [](bool on) { return std::exchange(Launcher::separate_workspaces, on); });

  py::class_<Verdicts>(module, "Verdicts")
      .def(py::init<py::object, py::object, py::tuple>())
      .def("recall", &Verdicts::recall)
      .def("remember", &Verdicts::remember);
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  bind_drivers(module);
  bind_arithmetic(module);
  bind_calls(module);
}

}  // namespace flash_ck::binding
