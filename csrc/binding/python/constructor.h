// Python takes microseconds to bind keywords to a NamedTuple of thirty fields, and every call makes one or two.
#pragma once

#include <pybind11/pybind11.h>

namespace flash_ck::binding {

// flash_ck/_C.pyi documents it.
pybind11::type with_native_constructor(pybind11::type named_tuple);

}  // namespace flash_ck::binding
