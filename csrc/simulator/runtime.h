// What a simulated kernel asks of the simulator's runtime. Like the kernels, it includes no standard header, which
// keeps their builds short.
#pragma once

namespace flash_ck::sim {

struct Geometry {
  unsigned blocks, threads, wave_size;
  unsigned long shared_bytes;
};

// Runs the blocks one after another, in a drawn order, with a fiber for each lane. Returns what went wrong, or null.
const char* launch(const Geometry& geometry, void (*kernel)(const void* params, void* shared), const void* params);

// The lane that is running.
struct Lane {
  int thread, block, blocks;
  char* shared;
};
const Lane& self();

[[noreturn]] void fail(const char* message);

// Lets other lanes run. A lane that changed what others may be waiting for says so, or the block counts as deadlocked.
void yield();
void note_progress();

// An instruction of a whole wave. When every lane has brought its `registers`, one of them runs `execute` on all.
using Execute = void (*)(void* const* registers, int lanes);
void collective(void* registers, Execute execute);

template <class Registers, class Function>
void across_wave(Registers& registers, Function) {
  collective(&registers,
             [](void* const* all, int lanes) { Function{}(reinterpret_cast<Registers* const*>(all), lanes); });
}

// Barrier `id` opens when `threads` have arrived; 0 threads means the whole block.
void barrier(int id, int threads, bool wait);

// Asynchronous instructions take effect as late as they may: when they are waited for. Each lane has a queue of each
// kind.
enum class Queue { kCopies, kBulkStores, kProducts, kCount };
void defer(Queue queue, void (*run)(const void* closure), const void* closure, unsigned long bytes);
void commit(Queue queue);
void drain(Queue queue, int pending_commits);

// The same for the loads that complete on a barrier in shared memory.
void defer_on(const void* barrier, void (*run)(const void* closure), const void* closure, unsigned long bytes);
void drain_on(const void* barrier);

template <class Closure>
void run_closure(const void* closure) {
  (*static_cast<const Closure*>(closure))();
}
template <class Closure>
void defer(Queue queue, Closure closure) {
  defer(queue, run_closure<Closure>, &closure, sizeof closure);
}
template <class Closure>
void defer_on(const void* barrier, Closure closure) {
  defer_on(barrier, run_closure<Closure>, &closure, sizeof closure);
}

// Fails unless the bytes lie in the block's shared memory, aligned.
void check_shared(const void* address, unsigned long bytes, unsigned long alignment);
// Fills them with NaN, as they are while a copy is in flight.
void poison(void* address, unsigned long bytes);

// wgmma and TMA reach shared memory through the async proxy. Where an ordinary access came first, and either of the two
// writes, the ordinary one's thread must have fenced in between. Accesses are followed by the 16-byte cell.
enum class Access { kRead, kWrite };
void note_ordinary(const void* address, Access access);
void fence_proxies();
bool has_unfenced_writes();
void check_fenced(const void* address, unsigned long bytes, Access access);

// d (m x n) += a (m x k) b (k x n), each row after row.
void multiply(int m, int n, int k, const float* a, const float* b, float* d);
// The same as NVIDIA's fp8 products do it: the sum and each term keep only the 14 leading bits of the largest of them.
void multiply_short(int m, int n, int k, const float* a, const float* b, float* d);
// And as its TF32 products do: the sum is exact until it is cut off, towards zero.
void multiply_truncating(int m, int n, int k, const float* a, const float* b, float* d);

// Number formats, from their definitions.
enum class Format { kF16, kBf16, kE4m3, kE4m3fnuz };
const float* values_of(Format format);  // by bit pattern
unsigned round_to(Format format, float x, bool saturate = false);

// The cycles that tiles take in LDS, counted on request.
bool counts_banks();
void count_lds(Access access, int phases, int cycles);

}  // namespace flash_ck::sim
