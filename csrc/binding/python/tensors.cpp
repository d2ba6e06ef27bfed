#include "binding/python/tensors.h"

namespace flash_ck::binding {
namespace {

// The parts that we use of DLPack's exchange interface, version 1, which torch has from 2.10 on.
struct DlTensor {
  char* data;
  std::int32_t device_type, device_id, rank;
  std::uint8_t code, bits;
  std::uint16_t lanes;
  const std::int64_t *sizes, *strides;
  std::uint64_t byte_offset;
};
struct DlExchange {
  std::uint32_t major, minor;
  void *earlier_version, *allocate, *export_owned, *import_owned;
  int (*view)(PyObject* object, DlTensor* tensor);
};

const DlExchange* find_exchange() {
  const py::object capsule =
      py::getattr(py::module_::import("torch").attr("Tensor"), "__dlpack_c_exchange_api__", py::none());
  if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) return nullptr;
  const auto* exchange = static_cast<const DlExchange*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  return exchange->major == 1 && exchange->view ? exchange : nullptr;
}

void set_rank(Tensor& tensor, std::size_t rank) {
  if (rank > Tensor::kMaxAxes) throw py::value_error("a tensor has too many axes");
  tensor.rank = rank;
}

void read_by_exchange(const DlExchange& exchange, py::handle object, Tensor& tensor) {
  DlTensor seen;
  if (exchange.view(object.ptr(), &seen) != 0) throw py::error_already_set();
  set_rank(tensor, seen.rank);
  tensor.data = seen.data + seen.byte_offset;
  tensor.itemsize = seen.bits / 8;
  tensor.dtype = seen.code << 8 | seen.bits;
  tensor.device = i64{seen.device_type} << 32 | unsigned(seen.device_id);
  std::copy_n(seen.sizes, seen.rank, tensor.sizes);
  std::copy_n(seen.strides, seen.rank, tensor.strides);
}

void read_by_attributes(py::handle object, Tensor& tensor) {
  const py::tuple sizes = object.attr("shape"), strides = object.attr("stride")();
  set_rank(tensor, sizes.size());
  tensor.data = reinterpret_cast<void*>(object.attr("data_ptr")().cast<std::uintptr_t>());
  tensor.itemsize = object.attr("itemsize").cast<int>();
  tensor.dtype = reinterpret_cast<std::intptr_t>(object.attr("dtype").ptr());
  tensor.device = py::hash(object.attr("device"));
  for (int axis = 0; axis < tensor.rank; ++axis) {
    tensor.sizes[axis] = sizes[axis].cast<i64>();
    tensor.strides[axis] = strides[axis].cast<i64>();
  }
}

}  // namespace

void read_tensor(py::handle object, Tensor& tensor) {
  static const DlExchange* exchange;
  static bool looked = false;  // not a guarded static: an import may let go of the GIL
  if (!looked) exchange = find_exchange(), looked = true;

  if (object.is_none())
    tensor.rank = -1;
  else if (exchange)
    read_by_exchange(*exchange, object, tensor);
  else
    read_by_attributes(object, tensor);
}

}  // namespace flash_ck::binding
