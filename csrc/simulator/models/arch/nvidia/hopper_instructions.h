// Models of what sm_90a adds, from the PTX manual. Of the swizzles only the 128-byte one is modelled.
#pragma once

#include "arch/nvidia/instructions.h"
#include "tensor_map.h"

namespace flash_ck {

template <int kRegisters>
void shrink_registers() {}
template <int kRegisters>
void grow_registers() {}

inline void named_sync(int barrier, int threads) { sim::barrier(barrier, threads, true); }
inline void named_arrive(int barrier, int threads) { sim::barrier(barrier, threads, false); }

struct Barrier {
  u8 arrivals, missing;
  u16 phase;
  int bytes;

  void init(int count) { *this = {u8(count), u8(count), 0, 0}; }
  void arrive(int times = 1) {
    while (times-- > 0) arrive_expecting(0);
  }
  void arrive_expecting(int expected) {
    if (missing-- == 0) sim::fail("a barrier had too many arrivals in one phase");
    receive(-expected);
  }
  void receive(int received) {
    bytes -= received;
    if (missing == 0 && bytes == 0) *this = {arrivals, arrivals, u16(phase ^ 1), 0};
    sim::note_progress();
  }
  void wait(u32 parity) {
    for (; phase == parity; sim::yield()) {
      sim::drain_on(this);
      if (phase != parity) return;
    }
  }
};

inline void proxy_fence() { sim::fence_proxies(); }
inline void global_proxy_fence() {}

namespace sim {

inline char* swizzled(u32 address) {
  char* pointer = self().shared + (address ^ (address >> 7 & 7) << 4);
  check_shared(pointer, 1, 1);
  return pointer;
}

inline const TensorMap& checked(const flash_ck::TensorMap& encoded, const void* shared) {
  const auto& map = reinterpret_cast<const TensorMap&>(encoded);
  if (map.swizzle_bytes != 128 || map.box[0] * map.element_bytes != 128 || map.box[3] != 1)
    fail("a box that is not modelled");
  if (map.box[1] > 256 || map.box[2] > 256) fail("a box is too large");
  check_aligned(map.data, 16);
  for (const i64 stride : map.byte_strides) {
    if (stride % 16 || stride < 0 || stride >> 40) fail("a tensor map has a bad stride");
  }
  check_shared(shared, 128 * map.box[1] * map.box[2], 128);
  return map;
}

// Calls `visit(shared, global)` for each 16 bytes of a box. `global` is null outside the tensor.
template <class Visit>
void for_each_cell(const TensorMap& map, u32 address, i64 x, i64 y, i64 z, i64 w, Visit visit) {
  for (int cell = 0; cell < 8 * map.box[1] * map.box[2]; ++cell) {
    const i64 index[4] = {x + cell % 8 * 16 / map.element_bytes, y + cell / 8 % map.box[1], z + cell / 8 / map.box[1],
                          w};
    bool inside = true;
    for (int axis = 0; axis < 4; ++axis) inside &= 0 <= index[axis] && index[axis] < map.sizes[axis];
    i64 offset = index[0] * map.element_bytes;
    for (int axis = 1; inside && axis < 4; ++axis) offset += index[axis] * map.byte_strides[axis - 1];
    visit(reinterpret_cast<Words<4>*>(swizzled(address + 16 * cell)),
          inside ? reinterpret_cast<Words<4>*>(const_cast<char*>(map.data) + offset) : nullptr);
  }
}

// Calls `visit(cell, outer, depth)` for each 16 bytes of `count` rows of an operand in shared memory, from row `first`.
template <class T, bool kTransposed, class Visit>
void for_each_operand_cell(u64 descriptor, int first, int count, Visit visit) {
  const bool plain = descriptor >> 62 == 0 && !kTransposed;
  if (descriptor >> 62 != 1 && !plain) fail("a swizzle that is not modelled");
  const u32 start = (descriptor & 0x3fff) * 16, leading = (descriptor >> 16 & 0x3fff) * 16,
            stride = (descriptor >> 32 & 0x3fff) * 16;
  constexpr int kCell = 16 / sizeof(T), kDepth = 2 * kCell;
  for (int outer = 0; outer < count; outer += kTransposed ? kCell : 1) {
    for (int depth = 0; depth < kDepth; depth += kTransposed ? 1 : kCell) {
      const int row = kTransposed ? depth : first + outer, byte = (kTransposed ? first + outer : depth) * sizeof(T);
      const u32 rows = start + row / 8 * stride;
      const char* cell = plain ? self().shared + rows + row % 8 * 16 + byte / 16 * leading
                               : swizzled(rows + row % 8 * 128 + byte / 128 * leading + byte % 128);
      visit(cell, outer, depth);
    }
  }
}

// Decodes them into `values[outer * outer_step + depth * depth_step]`.
template <class T, bool kTransposed>
void decode_shared(u64 descriptor, int first, int count, float* values, int outer_step, int depth_step) {
  const Decoder<T> decode;
  for_each_operand_cell<T, kTransposed>(descriptor, first, count, [&](const char* cell, int outer, int depth) {
    for (int i = 0; i < int(16 / sizeof(T)); ++i)
      values[outer * outer_step + depth * depth_step + i * (kTransposed ? outer_step : depth_step)] = decode(cell, i);
  });
}

// A product may read as soon as it is issued, so that is when its operands must have been fenced.
template <class T, bool kTransposed>
void check_operand(u64 descriptor, int count) {
  if (thread_index() % 32 != 0 || !has_unfenced_writes()) return;
  for_each_operand_cell<T, kTransposed>(descriptor, 0, count,
                                        [](const char* cell, int, int) { check_fenced(cell, 16, Access::kRead); });
}

}  // namespace sim

inline bool elected() { return thread_index() % kWaveSize == 0; }

inline void prefetch(const TensorMap&) {}
inline void tensor_load(void* destination, const TensorMap& encoded, Barrier& barrier, int x, int y, int z, int w) {
  const sim::TensorMap& map = sim::checked(encoded, destination);
  const int bytes = 128 * map.box[1] * map.box[2];
  sim::check_fenced(destination, bytes, sim::Access::kWrite);
  sim::poison(destination, bytes);
  sim::defer_on(&barrier, [=, &map, &barrier] {
    sim::for_each_cell(map, shared_address(destination), x, y, z, w,
                       [](Words<4>* shared, Words<4>* global) { *shared = global ? *global : Words<4>{}; });
    barrier.receive(bytes);
  });
}
constexpr auto& tensor_stream = tensor_load;
inline void tensor_store(const void* source, const TensorMap& encoded, int x, int y, int z, int w) {
  const sim::TensorMap& map = sim::checked(encoded, source);
  sim::check_fenced(source, 128 * map.box[1] * map.box[2], sim::Access::kRead);
  sim::defer(sim::Queue::kBulkStores, [=, &map] {
    sim::for_each_cell(map, shared_address(source), x, y, z, w, [](Words<4>* shared, Words<4>* global) {
      if (global) *global = *shared;
    });
  });
}
inline void bulk_load(void* destination, const void* source, int bytes, Barrier& barrier) {
  sim::check_shared(destination, bytes, 16);
  sim::check_aligned(source, 16);
  sim::check_fenced(destination, bytes, sim::Access::kWrite);
  sim::poison(destination, bytes);
  sim::defer_on(&barrier, [=, &barrier] {
    sim::copy(destination, source, bytes);
    barrier.receive(bytes);
  });
}
inline void bulk_commit() { sim::commit(sim::Queue::kBulkStores); }
inline void bulk_wait_read() { sim::drain(sim::Queue::kBulkStores, 0); }

inline Words<2> load_shared(const void* source) {
  sim::check_shared(source, 8, 8);
  sim::note_ordinary(source, sim::Access::kRead);
  return *static_cast<const Words<2>*>(source);
}
// Warpgroups clear the same rows without waiting for one another. A write that changes nothing needs no fence.
inline void store_shared(void* destination, const Words<4>& cell) {
  sim::check_shared(destination, 16, 16);
  if (__builtin_memcmp(destination, &cell, 16)) sim::note_ordinary(destination, sim::Access::kWrite);
  *static_cast<Words<4>*>(destination) = cell;
}

inline void store_matrices(void* row, const Words<4>& m) {
  struct Registers {
    u32* row;
    Words<4> m;
  } own{static_cast<u32*>(row), m};
  sim::check_shared(row, 16, 16);
  sim::note_ordinary(row, sim::Access::kWrite);
  sim::across_wave(own, [](Registers* const* lane, int) {
    for (int l = 0; l < 32; ++l) {
      for (int matrix = 0; matrix < 4; ++matrix) lane[8 * matrix + l / 4]->row[l % 4] = lane[l]->m[matrix];
    }
  });
}

// A product reads its operands, registers included, only when it is waited for.
template <int kWidth>
struct Wgmma {
  template <class T, bool kAdd, bool kTransposedA, bool kTransposedB, class A>
  static void issue(Vector<float, 8>* d, const A& a, u64 b) {
    struct Registers {
      float* d;
      If<kSame<A, u64>, u64, const A*> a;
      u64 b;
    } own{&d[0][0], {}, b};
    if constexpr (kSame<A, u64>)
      own.a = a, sim::check_operand<T, kTransposedA>(a, 64);
    else
      own.a = &a;
    sim::check_operand<T, kTransposedB>(b, kWidth);
    sim::defer(sim::Queue::kProducts, [own] {
      Registers registers = own;
      sim::across_wave(registers, [](Registers* const* lane, int) {
        constexpr int kDepth = 32 / sizeof(T);
        float a[16 * kDepth], b[kDepth * kWidth];
        if constexpr (kSame<A, u64>)
          sim::decode_shared<T, kTransposedA>(lane[0]->a, thread_index() / 32 % 4 * 16, 16, a, kDepth, 1);
        else
          sim::decode_rows<T>(a, [&](int l) { return lane[l]->a; });
        sim::decode_shared<T, kTransposedB>(lane[0]->b, 0, kWidth, b, 1, kWidth);
        for (int l = 0; !kAdd && l < 32; ++l) __builtin_memset(lane[l]->d, 0, kWidth / 2 * sizeof(float));
        sim::accumulate<T, kWidth>(a, b, [&](int l) { return lane[l]->d; });
      });
    });
  }
};

inline void wgmma_fence() {}
inline void wgmma_commit() { sim::commit(sim::Queue::kProducts); }
template <int kPending>
void wgmma_wait() {
  sim::drain(sim::Queue::kProducts, kPending);
  wave_sync();
}

inline void pin(float&) {}
inline void pin(u32&) {}

}  // namespace flash_ck
