// Runs calls on one device. Python says what serves each kind of call, once; the rest is worked out here at every call.
#pragma once

#include "binding/plan/planners.h"
#include "binding/python/record.h"

namespace flash_ck::binding {

// flash_ck/_C.pyi documents its methods. Its tables are guarded by the GIL.
class Launcher {
 public:
  Launcher(const Gpu& gpu, py::object catalogue, py::object stream, py::object allocate, py::object address_of);

  bool forward(py::handle call, py::handle out, py::handle lse, py::handle random_bytes, bool as_it_is);
  bool backward(py::handle call, py::handle gradients, bool as_it_is);
  void jvp(py::handle attention, py::handle out, py::handle lse, py::handle tangents);
  bool append(py::handle call, py::handle rotated_q);
  void combine(py::handle out_partial, py::handle lse_partial, py::handle out, py::handle lse);
  void fill(py::handle out, float value, py::handle sums);
  void refine_delta(py::handle out, py::handle magnified, py::handle dout, py::handle delta);
  void sink_gradient(py::handle sink, py::handle lse, py::handle delta, py::handle dsink);
  void block_table(const std::vector<std::pair<py::handle, py::handle>>& lists, py::handle table);

  static inline int generation = 0;  // the choices of earlier ones are void
  static inline bool separate_workspaces = false;

 private:
  class Call;

  // What serves one kind of call, at one class of lengths.
  struct Choice {
    Tiles tiles;
    py::object solution;
    Kernels kernels;  // loaded when first needed
  };

  template <class Make>
  std::shared_ptr<Choice> choice(const Key& key, Make make);
  template <class... Arguments>
  std::shared_ptr<Choice> helper(const Key& key, const char* name, Arguments... arguments);

  Tensor read(py::handle object) const;
  void relocate(py::handle object, Tensor& tensor) const;
  template <class Kind>
  void relocate(Record<Kind>& record) const;
  void run(Plan& plan) const;

  Gpu gpu_;
  py::object catalogue_, stream_, allocate_, address_of_;
  py::list records_;
  Table<std::shared_ptr<Choice>> choices_;
  int generation_ = 0;
};

}  // namespace flash_ck::binding
