// What is HIP's own: the current device, and host memory that kernels can reach. Constants are hip_runtime_api.h's.
#include "binding/driver/driver.h"

namespace flash_ck::binding {
namespace {

constexpr int kDeviceUnchanged = -1;

// hipDeviceProp_tR0600, whose layout is fixed from ROCm 6.0 on by the name of the call that fills it.
struct alignas(8) DeviceProperties {
  char before_compute_units[388];
  int compute_units;
  char before_arch[768];
  char arch[256];
  char rest[56];
};
static_assert(offsetof(DeviceProperties, arch) == 1160 && sizeof(DeviceProperties) == 1472);

}  // namespace

HipDriver::HipDriver(const std::string& path)
    : Driver(path, {.load_module = "hipModuleLoadData",
                    .get_function = "hipModuleGetFunction",
                    .launch = "hipModuleLaunchKernel",
                    .is_capturing = "hipStreamIsCapturing",
                    .exchange_capture_mode = "hipThreadExchangeStreamCaptureMode"}) {
  library_.bind(get_device_, "hipGetDevice");
  library_.bind(set_device_, "hipSetDevice");
  int devices = 0;
  check(library_.find<Status(int*)>("hipGetDeviceCount")(&devices), "start the HIP runtime");
}

std::string HipDriver::explain(Status status) const {
  library_.find<Status()>("hipGetLastError")();  // or torch's next check would report our error as its own
  return std::string(library_.find<const char*(Status)>("hipGetErrorString")(status)) + " (" +
         library_.find<const char*(Status)>("hipGetErrorName")(status) + ")";
}

Driver::Handle HipDriver::open_device(int device) const { return reinterpret_cast<Handle>(std::intptr_t{device}); }

int HipDriver::enter(Handle opened) const {
  const int device = reinterpret_cast<std::intptr_t>(opened);
  int current = 0;
  check(get_device_(&current), "read the current device");
  if (current == device) return kDeviceUnchanged;
  check(set_device_(device), "make the device current");
  return current;
}

void HipDriver::leave(int previous) const noexcept {
  if (previous != kDeviceUnchanged) set_device_(previous);
}

TensorMap HipDriver::encode(const TensorMapSpec&) const { throw std::invalid_argument("AMD GPUs have no tensor maps"); }

Address HipDriver::register_host(Address address, std::size_t bytes) const {
  constexpr unsigned kMapped = 2;
  Address on_device = 0;
  check(library_.find<Status(Address, std::size_t, unsigned)>("hipHostRegister")(address, bytes, kMapped),
        "register host memory");
  check(library_.find<Status(Address*, Address, unsigned)>("hipHostGetDevicePointer")(&on_device, address, 0),
        "map host memory");
  return on_device;
}

void HipDriver::unregister_host(Address address) const {
  check(library_.find<Status(Address)>("hipHostUnregister")(address), "unregister host memory");
}

void HipDriver::synchronize() const { check(library_.find<Status()>("hipDeviceSynchronize")(), "finish its kernels"); }

std::pair<std::string, int> HipDriver::device_info(int device) const {
  DeviceProperties properties{};
  check(library_.find<Status(DeviceProperties*, int)>("hipGetDevicePropertiesR0600")(&properties, device),
        "describe device", std::to_string(device));
  return {properties.arch, properties.compute_units};
}

}  // namespace flash_ck::binding
