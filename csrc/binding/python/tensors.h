// Reads PyTorch's tensors without a link to libtorch.
#pragma once

#include <pybind11/pybind11.h>

#include "binding/plan/tensor.h"

namespace flash_ck::binding {

namespace py = pybind11;

// None gives an absent tensor. Raises for an object that is no strided tensor in memory, or has too many axes.
void read_tensor(py::handle object, Tensor& tensor);

inline Tensor read_tensor(py::handle object) {
  Tensor tensor;
  read_tensor(object, tensor);
  return tensor;
}

}  // namespace flash_ck::binding
