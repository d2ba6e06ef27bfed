// What is CUDA's own: contexts, the opt-in to large shared memory, and tensor maps. Constants are cuda.h's.
#include "binding/driver/driver.h"

namespace flash_ck::binding {

CudaDriver::CudaDriver(const std::string& path)
    : Driver(path, {.load_module = "cuModuleLoadData",
                    .get_function = "cuModuleGetFunction",
                    .launch = "cuLaunchKernel",
                    .is_capturing = "cuStreamIsCapturing",
                    .exchange_capture_mode = "cuThreadExchangeStreamCaptureMode"}) {
  library_.bind(get_context_, "cuCtxGetCurrent");
  library_.bind(push_context_, "cuCtxPushCurrent_v2");
  library_.bind(pop_context_, "cuCtxPopCurrent_v2");
  library_.bind(encode_tiled_, "cuTensorMapEncodeTiled");
  library_.bind(launch_extended_, "cuLaunchKernelEx");
  check(library_.find<Status(unsigned)>("cuInit")(0), "start the CUDA driver");
  check(library_.find<Status(int*)>("cuDriverGetVersion")(&version_), "read the driver's version");
}

std::string CudaDriver::explain(Status status) const {
  const char *name = nullptr, *text = nullptr;
  library_.find<Status(Status, const char**)>("cuGetErrorName")(status, &name);
  library_.find<Status(Status, const char**)>("cuGetErrorString")(status, &text);
  return name && text ? std::string(text) + " (" + name + ")" : "CUDA error " + std::to_string(status);
}

// The primary context is the one that torch uses.
Driver::Handle CudaDriver::open_device(int ordinal) const {
  int device = 0;
  Handle context = nullptr;
  check(library_.find<Status(int*, int)>("cuDeviceGet")(&device, ordinal), "find device", std::to_string(ordinal));
  check(library_.find<Status(Handle*, int)>("cuDevicePrimaryCtxRetain")(&context, device), "open device",
        std::to_string(ordinal));
  return context;
}

// A thread may be on another device or, like the autograd thread before its first CUDA call, on none.
int CudaDriver::enter(Handle context) const {
  Handle current = nullptr;
  check(get_context_(&current), "read the current context");
  if (current == context) return false;
  check(push_context_(context), "make the device current");
  return true;
}

void CudaDriver::leave(int pushed) const noexcept {
  Handle context = nullptr;
  if (pushed) pop_context_(&context);
}

void CudaDriver::allow_shared_bytes(Handle function, unsigned bytes) const {
  constexpr int kMaxDynamicSharedBytes = 8;
  check(library_.find<Status(Handle, int, int)>("cuFuncSetAttribute")(function, kMaxDynamicSharedBytes, bytes),
        "reserve", std::to_string(bytes) + " bytes of shared memory");
}

Driver::Status CudaDriver::launch(Handle function, const Grid& grid, Stream stream, void** arguments) const {
  // Graphs can hold such a launch from CUDA 12.3 on.
  if (!grid.pdl || version_ < 12030) return Driver::launch(function, grid, stream, arguments);
  constexpr int kProgrammaticSerialization = 6;
  struct {
    int id;
    alignas(8) int value[16];
  } attribute{kProgrammaticSerialization, {1}};
  const struct {
    unsigned blocks[3], threads[3], shared_bytes;
    Stream stream;
    void* attributes;
    unsigned attribute_count;
  } config{{grid.blocks, 1, 1}, {grid.threads, 1, 1}, grid.shared_bytes, stream, &attribute, 1};
  return launch_extended_(&config, function, arguments, nullptr);
}

TensorMap CudaDriver::encode(const TensorMapSpec& spec) const {
  constexpr int kUint8 = 0, kUint16 = 1;  // copies ignore the type
  constexpr int kNoInterleave = 0, kSwizzle128Bytes = 3, kPromote128Bytes = 2, kZeroFill = 0;
  constexpr std::uint32_t kSteps[4] = {1, 1, 1, 1};
  alignas(128) TensorMap map{};  // as CUDA 13 declares it
  check(encode_tiled_(&map, spec.element_bytes == 1 ? kUint8 : kUint16, 4, spec.data, spec.sizes.data(),
                      spec.byte_strides.data(), spec.box.data(), kSteps, kNoInterleave, kSwizzle128Bytes,
                      kPromote128Bytes, kZeroFill),
        "encode a tensor map");
  return map;
}

}  // namespace flash_ck::binding
