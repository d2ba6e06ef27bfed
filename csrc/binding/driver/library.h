// A shared library opened at run time. It is never closed: launches and captured graphs may outlive any owner.
#pragma once

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace flash_ck::binding {

class Library {
 public:
  explicit Library(const std::string& path) : path_(path), handle_(dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) {
    if (!handle_) throw std::runtime_error(dlerror());
  }

  template <class Signature>
  Signature* find(const char* name) const {
    void* symbol = dlsym(handle_, name);
    if (!symbol) throw std::runtime_error(path_ + " has no function " + name);
    return reinterpret_cast<Signature*>(symbol);
  }

  template <class Signature>
  void bind(Signature*& function, const char* name) const {
    function = find<Signature>(name);
  }

 private:
  std::string path_;
  void* handle_;
};

}  // namespace flash_ck::binding
