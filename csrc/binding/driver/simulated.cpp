// Kernels that the host compiler built against the wave simulator.
#include <algorithm>
#include <cstring>

#include "binding/driver/kernel.h"
#include "binding/driver/library.h"
#include "simulator/tensor_map.h"

namespace flash_ck::binding {
namespace {

class SimulatedKernel : public Kernel {
 public:
  explicit SimulatedKernel(const std::string& path) : simulate_(Library(path).find<Simulate>("flash_ck_simulate")) {}

  TensorMap encode(const TensorMapSpec& spec) const override {
    sim::TensorMap plain{reinterpret_cast<const char*>(spec.data), {}, {}, {}, spec.element_bytes, 128};
    std::copy(spec.sizes.begin(), spec.sizes.end(), plain.sizes);
    std::copy(spec.byte_strides.begin(), spec.byte_strides.end(), plain.byte_strides);
    std::copy(spec.box.begin(), spec.box.end(), plain.box);
    TensorMap map{};
    std::memcpy(&map, &plain, sizeof plain);
    return map;
  }

  void launch(void* params, unsigned blocks, unsigned threads, Stream) const override {
    // The simulated device runs one kernel at a time, as a stream does.
    static std::mutex device;
    const std::lock_guard lock(device);
    if (const char* error = simulate_(params, blocks, threads)) throw std::runtime_error(error);
  }

 private:
  using Simulate = const char*(const void* params, unsigned blocks, unsigned threads);
  Simulate* simulate_;
};

}  // namespace

std::shared_ptr<Kernel> simulated_kernel(const std::string& path) { return std::make_shared<SimulatedKernel>(path); }

}  // namespace flash_ck::binding
