// CUDA's driver and HIP's runtime behind one interface. Their module calls differ only in name; each vendor's class
// adds what is its own. Nothing here needs a vendor's header or links a vendor's library.
#pragma once

#include <list>
#include <utility>

#include "binding/driver/kernel.h"
#include "binding/driver/library.h"

namespace flash_ck::binding {

class Driver : public std::enable_shared_from_this<Driver> {
 public:
  virtual ~Driver() = default;

  // Modules are never unloaded, since a captured graph may hold their kernels.
  // With `pdl`, the kernel itself waits for the one before it in the stream, and so may be started before that
  // ends.
  std::shared_ptr<Kernel> load(std::string code, const std::string& name, int device, unsigned shared_bytes, bool pdl);

 protected:
  using Status = int;
  using Handle = void*;

  struct Names {
    const char *load_module, *get_function, *launch, *is_capturing, *exchange_capture_mode;
  };
  Driver(const std::string& path, const Names& names);

  void check(Status status, const char* action, const std::string& subject = {}) const {
    if (status != 0) fail(status, action, subject);
  }

  struct Grid {
    unsigned blocks, threads, shared_bytes;
    bool pdl;
  };
  virtual Status launch(Handle function, const Grid& grid, Stream stream, void** arguments) const {
    return launch_(function, grid.blocks, 1, 1, grid.threads, 1, 1, grid.shared_bytes, stream, arguments, nullptr);
  }

  Library library_;

 private:
  class LoadedKernel;

  [[noreturn]] void fail(Status status, const char* action, const std::string& subject) const;

  virtual std::string explain(Status status) const = 0;
  virtual Handle open_device(int device) const = 0;
  virtual int enter(Handle device) const = 0;  // see Kernel::enter
  virtual void leave(int entered) const noexcept = 0;
  virtual void allow_shared_bytes(Handle /*function*/, unsigned /*bytes*/) const {}
  virtual TensorMap encode(const TensorMapSpec& spec) const = 0;

  Status (*load_module_)(Handle* module, const void* image);
  Status (*get_function_)(Handle* function, Handle module, const char* name);
  Status (*launch_)(Handle function, unsigned blocks_x, unsigned blocks_y, unsigned blocks_z, unsigned threads_x,
                    unsigned threads_y, unsigned threads_z, unsigned shared_bytes, Stream, void** arguments,
                    void** extra);
  Status (*is_capturing_)(Stream, int* capture_status);
  Status (*exchange_capture_mode_)(int* mode);

  std::mutex mutex_;
  std::list<std::string> images_;  // a runtime may read a module's image after it has loaded it
};

class CudaDriver : public Driver {
 public:
  explicit CudaDriver(const std::string& path);

 private:
  std::string explain(Status status) const override;
  Handle open_device(int device) const override;
  int enter(Handle context) const override;
  void leave(int pushed) const noexcept override;
  void allow_shared_bytes(Handle function, unsigned bytes) const override;
  TensorMap encode(const TensorMapSpec& spec) const override;
  Status launch(Handle function, const Grid& grid, Stream stream, void** arguments) const override;

  int version_ = 0;
  Status (*launch_extended_)(const void* config, Handle function, void** arguments, void** extra);
  Status (*get_context_)(Handle*);
  Status (*push_context_)(Handle);
  Status (*pop_context_)(Handle*);
  Status (*encode_tiled_)(void* map, int type, std::uint32_t rank, Address data, const std::uint64_t* sizes,
                          const std::uint64_t* byte_strides, const std::uint32_t* box, const std::uint32_t* steps,
                          int interleave, int swizzle, int l2_promotion, int fill);
};

class HipDriver : public Driver {
 public:
  explicit HipDriver(const std::string& path);

  // For running kernels on CPU tensors.
  Address register_host(Address address, std::size_t bytes) const;
  void unregister_host(Address address) const;
  void synchronize() const;
  std::pair<std::string, int> device_info(int device) const;

 private:
  std::string explain(Status status) const override;
  Handle open_device(int device) const override;
  int enter(Handle device) const override;
  void leave(int previous) const noexcept override;
  TensorMap encode(const TensorMapSpec& spec) const override;

  Status (*get_device_)(int*);
  Status (*set_device_)(int);
};

}  // namespace flash_ck::binding
