// The simulator's scheduler. A wave runs until it cannot, so waves drift as far apart as their barriers let them, and
// the order in which they run is drawn afresh for every round. So is the order of a launch's blocks.
// FLASH_CK_SIM_SEED changes the draws.
#include "runtime.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <numeric>
#include <random>
#include <vector>

#include "fiber.h"

namespace flash_ck::sim {
namespace {

struct Deferred {
  void (*run)(const void*);
  alignas(16) char closure[112];
  int commit;
};

struct Pending {
  std::vector<Deferred> entries;
  int commits = 0;
};

struct Wave;

struct Fiber {
  Lane lane;
  Wave* wave;
  Context context;
  bool finished;
  std::array<Pending, static_cast<int>(Queue::kCount)> queues;
  std::vector<int> unfenced[2];  // the cells that it has read, and written, since its last proxy fence
};

struct Wave {
  Fiber* fibers;
  int running, arrived;
  unsigned long generation;
  Execute execute;
  void* registers[64];
};

struct Gate {
  int arrived = 0;
  unsigned long generation = 0;
};

struct Block {
  Geometry geometry;
  void (*kernel)(const void*, void*);
  const void* params;
  char* shared;
  std::vector<Fiber> fibers;
  std::vector<Wave> waves;
  std::array<Gate, 16> gates;
  std::map<const void*, std::vector<Deferred>> loads;
  std::vector<int> unfenced[2];  // for each cell, how many such reads and writes there are
  int unfenced_writes = 0;
  Context scheduler;
  unsigned long progress = 0, progress_at_lap = 0;
  const char* error = nullptr;
};

// One launch runs at a time.
std::mutex launching;
Block* block;
Fiber* current;

Deferred make_deferred(void (*run)(const void*), const void* closure, unsigned long bytes, int commit) {
  Deferred deferred{run, {}, commit};
  if (bytes > sizeof deferred.closure) fail("a deferred instruction is too large");
  std::memcpy(deferred.closure, closure, bytes);
  return deferred;
}

void run_lane() {
  block->kernel(block->params, block->shared);
  if (!current->queues[static_cast<int>(Queue::kProducts)].entries.empty())
    fail("a lane ended with a product in flight");
  if (!current->queues[static_cast<int>(Queue::kBulkStores)].entries.empty())
    fail("a lane ended before its bulk stores had read");
  current->finished = true;
  --current->wave->running;
  note_progress();
  yield();
}

void run_block(int index, const Stacks& stacks, std::minstd_rand& random) {
  const Geometry& geometry = block->geometry;
  std::memset(block->shared, 0xff, geometry.shared_bytes);
  block->gates = {};
  block->loads.clear();
  for (auto& counts : block->unfenced) counts.assign(geometry.shared_bytes / 16 + 1, 0);
  block->unfenced_writes = 0;
  for (unsigned thread = 0; thread < geometry.threads; ++thread) {
    Fiber& fiber = block->fibers[thread];
    fiber.lane = {static_cast<int>(thread), index, static_cast<int>(geometry.blocks), block->shared};
    fiber.wave = &block->waves[thread / geometry.wave_size];
    fiber.finished = false;
    fiber.queues = {};
    for (auto& cells : fiber.unfenced) cells.clear();
    fiber.context.prepare(stacks.of(thread), Stacks::kBytes, run_lane);
    if (thread % geometry.wave_size == 0)
      *fiber.wave = {&fiber, static_cast<int>(geometry.wave_size), 0, 0, nullptr, {}};
  }

  std::vector<Wave*> order;
  for (Wave& wave : block->waves) order.push_back(&wave);
  while (!order.empty()) {
    const unsigned long before = block->progress;
    std::shuffle(order.begin(), order.end(), random);
    for (Wave* wave : order) {
      current =
          std::find_if(wave->fibers, wave->fibers + geometry.wave_size, [](Fiber& fiber) { return !fiber.finished; });
      block->progress_at_lap = block->progress;
      block->scheduler.switch_to(current->context);
      if (block->error) return;
    }
    std::erase_if(order, [](Wave* wave) { return wave->running == 0; });
    if (block->progress == before) {
      block->error = "deadlock: every lane of a block is waiting";
      return;
    }
  }
}

}  // namespace

const char* launch(const Geometry& geometry, void (*kernel)(const void*, void*), const void* params) {
  const std::lock_guard lock(launching);
  static const Stacks stacks;
  if (geometry.threads > Stacks::kMostLanes || geometry.threads % geometry.wave_size) return "bad block size";
  void* shared = nullptr;
  if (posix_memalign(&shared, 1024, geometry.shared_bytes)) return "out of memory";
  const std::unique_ptr<void, decltype(&std::free)> owner(shared, std::free);

  Block state{.geometry = geometry, .kernel = kernel, .params = params, .shared = static_cast<char*>(shared)};
  state.fibers.resize(geometry.threads);
  state.waves.resize(geometry.threads / geometry.wave_size);
  block = &state;
  const char* seed = std::getenv("FLASH_CK_SIM_SEED");
  std::minstd_rand random(seed ? std::strtoul(seed, nullptr, 10) + 1 : 1);
  std::vector<int> order(geometry.blocks);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random);
  for (auto index = order.begin(); index != order.end() && !state.error; ++index) run_block(*index, stacks, random);
  return state.error;
}

const Lane& self() { return current->lane; }

void fail(const char* message) {
  block->error = message;
  current->context.switch_to(block->scheduler);
  std::abort();
}

void note_progress() { ++block->progress; }

// Goes round the wave's lanes, until a whole lap has got nowhere.
void yield() {
  Fiber* const from = current;
  Wave& wave = *from->wave;
  Fiber* next = from;
  do {
    if (++next == wave.fibers + block->geometry.wave_size) {
      if (wave.running == 0 || block->progress == block->progress_at_lap)
        return from->context.switch_to(block->scheduler);
      block->progress_at_lap = block->progress;
      next = wave.fibers;
    }
  } while (next->finished);
  current = next;
  if (next != from) from->context.switch_to(next->context);
}

void collective(void* registers, Execute execute) {
  Wave& wave = *current->wave;
  const int lanes = block->geometry.wave_size;
  if (wave.arrived > 0 && wave.execute != execute) fail("the lanes of a wave are at different wave-wide instructions");
  wave.execute = execute;
  wave.registers[current - wave.fibers] = registers;
  note_progress();
  if (++wave.arrived < lanes) {
    for (const unsigned long generation = wave.generation; wave.generation == generation;) yield();
    return;
  }
  execute(wave.registers, lanes);
  wave.arrived = 0;
  ++wave.generation;
}

void barrier(int id, int threads, bool wait) {
  Gate& gate = block->gates.at(id);
  const unsigned long generation = gate.generation;
  note_progress();
  if (++gate.arrived == (threads ? threads : static_cast<int>(block->geometry.threads))) gate = {0, generation + 1};
  while (wait && gate.generation == generation) yield();
}

void defer(Queue queue, void (*run)(const void*), const void* closure, unsigned long bytes) {
  Pending& pending = current->queues[static_cast<int>(queue)];
  pending.entries.push_back(make_deferred(run, closure, bytes, pending.commits));
}

void commit(Queue queue) { ++current->queues[static_cast<int>(queue)].commits; }

void drain(Queue queue, int pending_commits) {
  Pending& pending = current->queues[static_cast<int>(queue)];
  auto entry = pending.entries.begin();
  for (; entry != pending.entries.end() && entry->commit < pending.commits - pending_commits; ++entry)
    entry->run(entry->closure);
  pending.entries.erase(pending.entries.begin(), entry);
}

void defer_on(const void* barrier, void (*run)(const void*), const void* closure, unsigned long bytes) {
  block->loads[barrier].push_back(make_deferred(run, closure, bytes, 0));
  note_progress();
}

void drain_on(const void* barrier) {
  const auto found = block->loads.find(barrier);
  if (found == block->loads.end()) return;
  const auto loads = block->loads.extract(found);
  for (const Deferred& load : loads.mapped()) load.run(load.closure);
}

void check_shared(const void* address, unsigned long bytes, unsigned long alignment) {
  const unsigned long offset = static_cast<const char*>(address) - block->shared;
  if (offset > block->geometry.shared_bytes || bytes > block->geometry.shared_bytes - offset)
    fail("an access outside shared memory");
  if (offset % alignment) fail("a misaligned access to shared memory");
}

void note_ordinary(const void* address, Access access) {
  const int kind = static_cast<int>(access), cell = (static_cast<const char*>(address) - block->shared) / 16;
  current->unfenced[kind].push_back(cell);
  ++block->unfenced[kind][cell];
  block->unfenced_writes += access == Access::kWrite;
}

void fence_proxies() {
  block->unfenced_writes -= current->unfenced[static_cast<int>(Access::kWrite)].size();
  for (int kind = 0; kind < 2; ++kind) {
    for (const int cell : current->unfenced[kind]) --block->unfenced[kind][cell];
    current->unfenced[kind].clear();
  }
}

bool has_unfenced_writes() { return block->unfenced_writes > 0; }

void check_fenced(const void* address, unsigned long bytes, Access access) {
  const auto& [reads, writes] = block->unfenced;
  const unsigned long first = (static_cast<const char*>(address) - block->shared) / 16;
  for (unsigned long cell = first; cell < first + bytes / 16; ++cell) {
    if (writes[cell] || (access == Access::kWrite && reads[cell]))
      fail("wgmma or TMA follows an ordinary access to shared memory with no proxy fence between them");
  }
}

void poison(void* address, unsigned long bytes) { std::memset(address, 0xff, bytes); }

}  // namespace flash_ck::sim
