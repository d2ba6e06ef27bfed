#include "binding/python/verdicts.h"

namespace flash_ck::binding {
namespace {

// Scales, windows and diagonals are in the keys, and a program may change those at every call.
constexpr std::size_t kMaxVerdicts = 4096;

py::handle item_of(py::handle tuple, int i) { return PyTuple_GET_ITEM(tuple.ptr(), i); }

}  // namespace

// Each `add` tells whether what it was given is usual.
class Verdicts::Signature {
 public:
  explicit Signature(const Verdicts& owner) : owner_(owner) {}

  Key key;

  // As the place of the first size that it equals.
  bool add_size(i64 size) {
    if (size < 0 || size > kMaxTokens || count_ == kMaxSizes) return false;
    const int place = std::find(sizes_, sizes_ + count_, size) - sizes_;
    if (place == count_) sizes_[count_++] = size;
    key.add(char(place));
    return true;
  }

  bool add_length(py::handle item) {
    int overflow;
    return PyLong_CheckExact(item.ptr()) && add_size(PyLong_AsLongLongAndOverflow(item.ptr(), &overflow));
  }

  bool add(py::handle item, Tensor& tensor) {
    PyObject* const object = item.ptr();
    int overflow = 0;
    if (object == Py_None || PyBool_Check(object)) {
      key.add(object == Py_None ? 'N' : object == Py_True ? 'T' : 'F');
    } else if (owner_.is_tensor(item)) {
      read_tensor(item, tensor);
      key.add('t', tensor.dtype, tensor.device, char(tensor.rank));
      return std::all_of(tensor.sizes, tensor.sizes + tensor.rank, [&](i64 size) { return add_size(size); });
    } else if (PyFloat_CheckExact(object)) {
      key.add('f', PyFloat_AS_DOUBLE(object));
    } else if (PyLong_CheckExact(object)) {
      key.add('i', PyLong_AsLongLongAndOverflow(object, &overflow));
    } else if (PyUnicode_CheckExact(object)) {
      key.add('s').add_text(item.cast<std::string_view>());
    } else {
      return (PyTuple_CheckExact(object) || PyList_CheckExact(object)) && add_items(item, /*tensors=*/false);
    }
    return !overflow;
  }

  // A tensor among a window's bounds stands for its value, which no key could hold.
  bool add_items(py::handle sequence, bool tensors) {
    const Py_ssize_t count = PySequence_Fast_GET_SIZE(sequence.ptr());
    key.add('(', count);
    Tensor unused;
    return std::all_of(
        PySequence_Fast_ITEMS(sequence.ptr()), PySequence_Fast_ITEMS(sequence.ptr()) + count,
        [&](PyObject* item) { return owner_.is_tensor(item) == tensors && !PyList_Check(item) && add(item, unused); });
  }

 private:
  static constexpr int kMaxSizes = 64;

  const Verdicts& owner_;
  i64 sizes_[kMaxSizes] = {0, 1};
  int count_ = 2;
};

Verdicts::Verdicts(py::object request_type, py::object call_type, py::tuple plain_types)
    : request_type_(request_type), call_type_(call_type), plain_types_(plain_types) {
  auto place = [&](std::string_view name) { return find_field(request_type, name); };
  for (const py::handle name : call_type.attr("_fields")) sources_.push_back(place(name.cast<std::string_view>()));
  q_ = place("q"), k_ = place("k"), v_ = place("v");
  cu_seqlens_q_ = place("cu_seqlens_q"), block_table_ = place("block_table"), captured_ = place("captured");
  max_seqlen_q_ = place("max_seqlen_q"), max_seqlen_k_ = place("max_seqlen_k");
}

bool Verdicts::is_tensor(py::handle item) const {
  for (const py::handle type : plain_types_) {
    if (type.ptr() == reinterpret_cast<PyObject*>(Py_TYPE(item.ptr()))) return true;
  }
  return false;
}

// Whether the key leaves out this field's value, which a call must then take from its request unchanged.
bool Verdicts::is_passed_on(py::handle request, int field) const {
  return field == max_seqlen_q_ || field == max_seqlen_k_ || field == captured_ || is_tensor(item_of(request, field));
}

std::optional<Key> Verdicts::key_of(py::handle request, py::handle context) const try {
  if (!py::type::handle_of(request).is(request_type_)) return {};
  Signature signature(*this);
  signature.key.add(context.ptr());
  Tensor q, k, v, cu_seqlens_q, block_table, other;
  for (int i = 0; i < PyTuple_GET_SIZE(request.ptr()); ++i) {
    const py::handle item = item_of(request, i);
    Tensor& tensor = i == q_              ? q
                     : i == k_            ? k
                     : i == v_            ? v
                     : i == cu_seqlens_q_ ? cu_seqlens_q
                     : i == block_table_  ? block_table
                                          : other;
    const bool usual = i == max_seqlen_q_ || i == max_seqlen_k_ ? signature.add_length(item)
                       : i == captured_ ? (PyList_Check(item.ptr()) || PyTuple_Check(item.ptr())) &&
                                              signature.add_items(item, /*tensors=*/true)
                                        : signature.add(item, tensor);
    if (!usual) return {};
  }
  const i64 batch = cu_seqlens_q ? cu_seqlens_q.size(-1) - 1 : q.size(-4);
  const bool within_limits = signature.add_size(batch) && signature.add_size(k.size(-3) * block_table.size(-1)) &&
                             batch * q.size(-2) <= kMaxSequenceHeads;
  if (!within_limits) return {};
  signature.key.add(q.size(-2), q.size(-1), k.size(-2), k.size(-1), v.size(-1));
  return std::move(signature.key);
} catch (const std::exception&) {
  return {};  // a tensor that cannot be read, such as a meta or a sparse one
}

py::object Verdicts::recall(py::handle request, py::handle context) const {
  const std::optional<Key> key = key_of(request, context);
  const auto found = key ? calls_.find(*key) : calls_.end();
  if (found == calls_.end()) return py::none();
  const py::tuple fields = found->second;
  auto* type = reinterpret_cast<PyTypeObject*>(call_type_.ptr());
  py::object call = py::reinterpret_steal<py::object>(type->tp_alloc(type, sources_.size()));
  if (!call) throw py::error_already_set();
  for (std::size_t i = 0; i < sources_.size(); ++i) {
    const py::handle field = item_of(fields, i);
    PyTuple_SET_ITEM(call.ptr(), i,
                     (field.ptr() == Py_Ellipsis ? item_of(request, sources_[i]) : field).inc_ref().ptr());
  }
  return call;
}

void Verdicts::remember(py::handle request, py::handle context, py::handle call) {
  const std::optional<Key> key = key_of(request, context);
  if (!key) return;
  py::tuple fields(sources_.size());
  int passed_on = 0;
  for (std::size_t i = 0; i < sources_.size(); ++i) {
    const py::handle field = item_of(call, i);
    const bool passes = sources_[i] >= 0 && is_passed_on(request, sources_[i]);
    // The checks cast, viewed, drew or read a tensor: that has to be done every time.
    if (passes ? !field.is(item_of(request, sources_[i])) : is_tensor(field)) return;
    fields[i] = passes ? py::handle(Py_Ellipsis) : field;
    passed_on += passes;
  }
  for (int i = 0; i < PyTuple_GET_SIZE(request.ptr()); ++i) passed_on -= is_passed_on(request, i);
  if (passed_on != 0) return;  // a tensor stood for a number
  if (calls_.size() >= kMaxVerdicts) calls_.clear();
  calls_.insert_or_assign(*key, fields);
}

}  // namespace flash_ck::binding
