#include "binding/driver/driver.h"

namespace flash_ck::binding {

class Driver::LoadedKernel : public Kernel {
 public:
  LoadedKernel(std::shared_ptr<const Driver> driver, std::string name, Handle device, Handle function,
               unsigned shared_bytes, bool pdl)
      : driver_(std::move(driver)),
        name_(std::move(name)),
        device_(device),
        function_(function),
        shared_bytes_(shared_bytes),
        pdl_(pdl) {}

  int enter() const override { return driver_->enter(device_); }
  void leave(int entered) const noexcept override { driver_->leave(entered); }

  TensorMap encode(const TensorMapSpec& spec) const override { return driver_->encode(spec); }

  void launch(void* params, unsigned blocks, unsigned threads, Stream stream) const override {
    driver_->check(driver_->launch(function_, {blocks, threads, shared_bytes_, pdl_}, stream, &params), "launch",
                   name_);
  }

 private:
  bool capturing(Stream stream) const override {
    int capture_status = 0;
    driver_->check(driver_->is_capturing_(stream, &capture_status), "query the stream for", name_);
    return capture_status != 0;
  }

  std::shared_ptr<const Driver> driver_;
  std::string name_;
  Handle device_, function_;
  unsigned shared_bytes_;
  bool pdl_;
};

Driver::Driver(const std::string& path, const Names& names) : library_(path) {
  library_.bind(load_module_, names.load_module);
  library_.bind(get_function_, names.get_function);
  library_.bind(launch_, names.launch);
  library_.bind(is_capturing_, names.is_capturing);
  library_.bind(exchange_capture_mode_, names.exchange_capture_mode);
}

void Driver::fail(Status status, const char* action, const std::string& subject) const {
  throw std::runtime_error(std::string("flash_ck could not ") + action + (subject.empty() ? "" : " ") + subject + ": " +
                           explain(status));
}

std::shared_ptr<Kernel> Driver::load(std::string code, const std::string& name, int device, unsigned shared_bytes,
                                     bool pdl) {
  const std::lock_guard lock(mutex_);
  const Handle opened = open_device(device);
  const Finally restore_device([this, entered = enter(opened)] { leave(entered); });

  // Loading allocates, which a stream capture in the default mode forbids. It puts nothing on the captured stream.
  constexpr int kRelaxedCapture = 2;
  int mode = kRelaxedCapture;
  check(exchange_capture_mode_(&mode), "relax stream capture to load", name);
  const Finally restore_mode([&] { exchange_capture_mode_(&mode); });

  Handle module = nullptr, function = nullptr;
  check(load_module_(&module, images_.emplace_back(std::move(code)).data()), "load", name);
  check(get_function_(&function, module, name.c_str()), "find the kernel", name);
  allow_shared_bytes(function, shared_bytes);
  return std::make_shared<LoadedKernel>(shared_from_this(), name, opened, function, shared_bytes, pdl);
}

}  // namespace flash_ck::binding
