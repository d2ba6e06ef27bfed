// A kernel that is ready to launch: on a GPU, or in the simulator.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>

#include "params.h"

namespace flash_ck::binding {

using Address = std::uintptr_t;
using Stream = void*;

// A tiled view of a tensor of four axes, innermost first, for TMA. A row of its box is 128 bytes, which are swizzled.
// Reads past its sizes give zeros.
struct TensorMapSpec {
  Address data;
  int element_bytes;
  std::array<std::uint64_t, 4> sizes;
  std::array<std::uint64_t, 3> byte_strides;
  std::array<std::uint32_t, 4> box;
};

class Kernel {
 public:
  virtual ~Kernel() = default;

  // A launch runs between these two. `enter` makes the kernel's device current, and returns what `leave` must undo.
  virtual int enter() const { return 0; }
  virtual void leave(int) const noexcept {}

  virtual TensorMap encode(const TensorMapSpec& spec) const = 0;
  virtual void launch(void* params, unsigned blocks, unsigned threads, Stream stream) const = 0;

  // One of the module's work counters that no overlapping launch uses, or -1. Launches on one stream never overlap, so
  // they share a counter. A captured launch may be replayed on any stream at any time, so it keeps its own for ever.
  int counter_slot(Stream stream) {
    if (stream == kPerThreadStream) return -1;
    const bool captured = stream && capturing(stream);
    const std::lock_guard lock(mutex_);
    if (captured) return fresh_slot();
    const auto [entry, is_new] = stream_slots_.try_emplace(stream);
    if (is_new) entry->second = fresh_slot();
    return entry->second;
  }

 private:
  // In CUDA and HIP alike, this one handle names a different stream in each thread.
  static inline const Stream kPerThreadStream = reinterpret_cast<Stream>(2);

  virtual bool capturing(Stream) const { return false; }
  int fresh_slot() { return slots_used_ < kCounterSlots ? slots_used_++ : -1; }

  std::mutex mutex_;
  std::unordered_map<Stream, int> stream_slots_;
  int slots_used_ = 0;
};

// Calls a function at the end of its scope.
template <class Function>
class Finally {
 public:
  explicit Finally(Function function) : function_(function) {}
  Finally(const Finally&) = delete;
  ~Finally() { function_(); }

 private:
  Function function_;
};

std::shared_ptr<Kernel> simulated_kernel(const std::string& path);

}  // namespace flash_ck::binding
