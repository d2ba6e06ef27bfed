// The parameter structs of params.h as lists of fields, from which Python packs them.
#pragma once

#include <cstddef>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

namespace flash_ck::binding {

using Field = std::tuple<std::string, std::size_t, std::string>;  // dotted name, offset, format for Python's `struct`
using Layout = std::pair<std::string, std::vector<Field>>;        // the bytes of its defaults, fields

Layout layout(const std::string& name);

}  // namespace flash_ck::binding
