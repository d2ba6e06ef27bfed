#include "binding/python/constructor.h"

#include <algorithm>
#include <vector>

namespace flash_ck::binding {
namespace {

namespace py = pybind11;

// Its references are never given up. A field that has no default has null.
struct Fields {
  PyObject* type;
  std::vector<PyObject*> names, defaults;
};
std::vector<Fields> known;

// False if the arguments do not fit. Names are compared by address, since Python interns those in source code.
bool bind(const Fields& fields, PyObject* const* arguments, std::size_t positional, PyObject* keywords,
          PyObject** items) {
  const std::size_t size = fields.names.size();
  if (positional > size) return false;
  for (std::size_t i = 0; i < positional; ++i) items[i] = Py_NewRef(arguments[i]);
  for (Py_ssize_t n = 0; keywords && n < PyTuple_GET_SIZE(keywords); ++n) {
    const std::size_t i = std::ranges::find(fields.names, PyTuple_GET_ITEM(keywords, n)) - fields.names.begin();
    if (i == size || items[i]) return false;
    items[i] = Py_NewRef(arguments[positional + n]);
  }
  for (std::size_t i = positional; i < size; ++i) {
    if (!items[i] && !(items[i] = Py_XNewRef(fields.defaults[i]))) return false;
  }
  return true;
}

PyObject* construct(PyObject* type, PyObject* const* arguments, std::size_t count, PyObject* keywords) {
  const Fields& fields = *std::ranges::find(known, type, &Fields::type);
  const std::size_t positional = PyVectorcall_NARGS(count);
  PyObject* record = PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(type), fields.names.size());
  if (!record || bind(fields, arguments, positional, keywords, PySequence_Fast_ITEMS(record))) return record;
  Py_DECREF(record);

  // Python's own constructor words the error.
  std::vector<PyObject*> with_type{type};
  with_type.insert(with_type.end(), arguments, arguments + positional + (keywords ? PyTuple_GET_SIZE(keywords) : 0));
  const auto original = py::reinterpret_steal<py::object>(PyObject_GetAttrString(type, "__new__"));
  return original ? PyObject_Vectorcall(original.ptr(), with_type.data(), 1 + positional, keywords) : nullptr;
}

}  // namespace

py::type with_native_constructor(py::type named_tuple) {
  Fields fields{named_tuple.inc_ref().ptr()};
  const py::dict defaults = named_tuple.attr("_field_defaults");
  for (const py::handle name : named_tuple.attr("_fields")) {
    fields.names.push_back(name.inc_ref().ptr());
    fields.defaults.push_back(Py_XNewRef(PyDict_GetItem(defaults.ptr(), name.ptr())));
  }
  known.push_back(std::move(fields));
  reinterpret_cast<PyTypeObject*>(named_tuple.ptr())->tp_vectorcall = construct;  // no subclass inherits it
  return named_tuple;
}

}  // namespace flash_ck::binding
