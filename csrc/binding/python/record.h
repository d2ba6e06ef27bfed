// A NamedTuple whose fields are read by name at the price of an index, and the keys of tables that are made from one.
#pragma once

#include <cstring>
#include <string>
#include <string_view>
#include <unordered_map>

#include "binding/python/tensors.h"

namespace flash_ck::binding {

template <std::size_t kSize>
struct Name {
  char text[kSize];
  constexpr Name(const char (&literal)[kSize]) { std::copy_n(literal, kSize, text); }
};

// The place of a field in a NamedTuple, or -1.
inline int find_field(py::handle record, std::string_view name) {
  const py::tuple fields = record.attr("_fields");
  for (std::size_t i = 0; i < fields.size(); ++i) {
    if (fields[i].cast<std::string_view>() == name) return i;
  }
  return -1;
}

class Key {
 public:
  template <class... Numbers>
  Key& add(Numbers... numbers) {
    char* next = extend((sizeof numbers + ...));
    ((std::memcpy(next, &numbers, sizeof numbers), next += sizeof numbers), ...);
    return *this;
  }
  Key& add_text(std::string_view text) {
    text.copy(add(int(text.size())).extend(text.size()), text.size());
    return *this;
  }

  bool operator==(const Key& other) const { return bytes() == other.bytes(); }
  struct Hash {
    std::size_t operator()(const Key& key) const { return std::hash<std::string_view>()(key.bytes()); }
  };

 private:
  std::string_view bytes() const { return {room_.data(), size_}; }

  // A key is some sixty small pieces, and a string would make a call for each.
  char* extend(std::size_t bytes) {
    if ((size_ += bytes) > room_.size()) room_.resize(size_ + 512);
    return room_.data() + size_ - bytes;
  }

  std::string room_;
  std::size_t size_ = 0;
};

template <class Value>
using Table = std::unordered_map<Key, Value, Key::Hash>;

// All records of one `Kind` have the same fields. Each of their tensors is read once.
template <class Kind>
class Record {
 public:
  explicit Record(py::handle tuple) : tuple_(tuple) {
    if (!PyTuple_Check(tuple.ptr()) || size() > kMaxFields) throw py::type_error("a call must be a NamedTuple");
    for (int i = 0; i < size(); ++i) {
      PyObject* item = at(i).ptr();
      constexpr unsigned long kPlainData =
          Py_TPFLAGS_LONG_SUBCLASS | Py_TPFLAGS_UNICODE_SUBCLASS | Py_TPFLAGS_LIST_SUBCLASS | Py_TPFLAGS_TUPLE_SUBCLASS;
      if (item != Py_None && !(Py_TYPE(item)->tp_flags & kPlainData) && !PyFloat_Check(item))
        read_tensor(item, tensors_[i]);
    }
  }

  py::handle object() const { return tuple_; }
  int size() const { return PyTuple_GET_SIZE(tuple_.ptr()); }
  py::handle at(int i) const { return PyTuple_GET_ITEM(tuple_.ptr(), i); }
  Tensor& tensor_at(int i) { return tensors_[i]; }

  template <Name kName>
  py::handle get() const {
    return at(place<kName>());
  }
  template <Name kName, class Number>
  Number number() const {
    return get<kName>().template cast<Number>();
  }
  template <Name kName>
  const Tensor& tensor() const {
    return tensors_[place<kName>()];
  }
  template <Name kName>
  Tensor& tensor() {
    return tensors_[place<kName>()];
  }

  // What any kernel may be compiled for: each tensor's dtype, whether each float is 0, the bools and the texts. An int
  // is a run-time value.
  void add_features(Key& key) const {
    for (int i = 0; i < size(); ++i) {
      const py::handle item = at(i);
      if (tensors_[i]) key.add(char(i), tensors_[i].dtype);
      if (PyFloat_Check(item.ptr())) key.add(char(i), PyFloat_AS_DOUBLE(item.ptr()) != 0);
      if (item.ptr() == Py_True) key.add(char(i), true);
      if (PyUnicode_Check(item.ptr())) key.add(char(i)).add_text(item.cast<std::string_view>());
    }
    key.add(char(-1));
  }

 private:
  static constexpr int kMaxFields = 40;

  template <Name kName>
  int place() const {
    static int found = -1;
    if (found < 0 && (found = find_field(tuple_, kName.text)) < 0) throw py::attribute_error(kName.text);
    return found;
  }

  py::handle tuple_;
  Tensor tensors_[kMaxFields];
};

}  // namespace flash_ck::binding
