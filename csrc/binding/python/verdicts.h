// Remembers the requests that passed Python's checks, so that others of their kind need not be checked again.
//
// The checks see a request's plain values, its tensors' dtypes, devices, heads and head dims, and which of its other
// sizes equal one another. Those make the key. A length is in it only as such an equality, and so a new one costs
// nothing. Whatever is unusual has no key, and is checked in Python every time.
#pragma once

#include <optional>
#include <vector>

#include "binding/python/record.h"

namespace flash_ck::binding {

// flash_ck/_C.pyi documents its methods.
class Verdicts {
 public:
  Verdicts(py::object request_type, py::object call_type, py::tuple plain_types);

  py::object recall(py::handle request, py::handle context) const;
  void remember(py::handle request, py::handle context, py::handle call);

 private:
  class Signature;

  std::optional<Key> key_of(py::handle request, py::handle context) const;
  bool is_tensor(py::handle item) const;
  bool is_passed_on(py::handle request, int field) const;

  py::object request_type_, call_type_;
  py::tuple plain_types_;
  std::vector<int> sources_;  // for each field of a call, the request's of the same name, or -1
  int q_, k_, v_, cu_seqlens_q_, block_table_, max_seqlen_q_, max_seqlen_k_, captured_;
  // Each call's fields, with Ellipsis for those that are the request's own.
  Table<py::tuple> calls_;
};

}  // namespace flash_ck::binding
