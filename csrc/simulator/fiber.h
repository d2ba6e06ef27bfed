// Fibers: stacks that share one thread cooperatively.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>
#include <new>

// swapcontext makes a system call at every switch, but it is portable, and the sanitizers know it.
#if defined(__x86_64__) && !defined(__SANITIZE_ADDRESS__)
#define FLASH_CK_OWN_SWITCH 1
#else
#include <ucontext.h>
#endif

namespace flash_ck::sim {

#ifdef FLASH_CK_OWN_SWITCH

extern "C" void flash_ck_switch_stacks(void** from, void* to);
asm(R"(
  .text
  .hidden flash_ck_switch_stacks
  .globl flash_ck_switch_stacks
flash_ck_switch_stacks:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
)");

class Context {
 public:
  void prepare(char* stack, std::size_t bytes, void (*entry)()) {
    // Six saved registers, the entry point, and the place of a return address, which a call would have pushed.
    auto* top = reinterpret_cast<void**>(stack + bytes);
    top[-1] = nullptr;
    top[-2] = reinterpret_cast<void*>(entry);
    stack_pointer_ = top - 8;
  }
  void switch_to(Context& other) { flash_ck_switch_stacks(&stack_pointer_, other.stack_pointer_); }

 private:
  void* stack_pointer_ = nullptr;
};

#else

class Context {
 public:
  void prepare(char* stack, std::size_t bytes, void (*entry)()) {
    getcontext(&context_);
    context_.uc_stack = {.ss_sp = stack, .ss_flags = 0, .ss_size = bytes};
    context_.uc_link = nullptr;
    makecontext(&context_, entry, 0);
  }
  void switch_to(Context& other) { swapcontext(&context_, &other.context_); }

 private:
  ucontext_t context_{};
};

#endif

// The stacks of a block's lanes. Only the pages that are touched take memory.
class Stacks {
 public:
  static constexpr int kMostLanes = 1024;
  // Not a power of two apart, or the lanes' hot frames would share a few cache sets.
  static constexpr std::size_t kBytes = 256 * 1024 + 4096 + 320;

  Stacks()
      : memory_(mmap(nullptr, kMostLanes * kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE,
                     -1, 0)) {
    if (memory_ == MAP_FAILED) throw std::bad_alloc();
  }
  ~Stacks() { munmap(memory_, kMostLanes * kBytes); }
  Stacks(const Stacks&) = delete;
  Stacks& operator=(const Stacks&) = delete;

  char* of(int lane) const { return static_cast<char*>(memory_) + lane * kBytes; }

 private:
  void* memory_;
};

}  // namespace flash_ck::sim
