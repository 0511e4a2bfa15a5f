#include "tests/emulator/grid.h"

#include <sys/mman.h>

#include <algorithm>
#include <boost/context/detail/fcontext.hpp>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "tests/emulator/warp_operations.h"

namespace tandem::emulator {

RunningThread running;

namespace {

// Boost's bare switch. A thread hands over to the next lane directly, which fiber objects cannot.
namespace context = boost::context::detail;

constexpr int kMaxThreads = 1024;
constexpr size_t kStackBytes = 256 << 10;
constexpr int kCopyBytes = 16;

struct Copy {
  void* to;
  int group;
  std::array<std::byte, kCopyBytes> bytes;
};

struct Fiber {
  context::fcontext_t resume = nullptr;
  void* stack = nullptr;
  Fiber* next = nullptr;  // Runs when this one stops.
  int index = 0;
  bool finished = false;
  bool has_awaited = false;
  bool abandoned = false;  // In the middle of a kernel, so that it must start afresh.
  Meeting meeting = Meeting::kBlock;
  Operands* operands = nullptr;
  std::vector<Copy> copies;
  int groups = 0;  // Of copies, committed so far.
};

struct Scheduler {
  std::array<Fiber, kMaxThreads> threads;
  Fiber host;
  Fiber* current = &host;
  const std::function<void()>* body = nullptr;
  GridRun run = GridRun::kWhole;
  uint64_t early_copies = 0;  // Their hash.
  std::minstd_rand random{[] {
    const char* seed = std::getenv("TANDEM_EMULATOR_SEED");
    return seed != nullptr ? std::strtoul(seed, nullptr, 10) : 1;
  }()};
} scheduler;

void Arrive(context::transfer_t from) { static_cast<Fiber*>(from.data)->resume = from.fctx; }

void SwitchTo(Fiber* next) {
  Fiber* self = std::exchange(scheduler.current, next);
  running.index = next->index;
  Arrive(context::jump_fcontext(next->resume, self));
}

// A fiber serves the same thread of one block after another.
void Serve(context::transfer_t from) {
  Arrive(from);
  Fiber& self = *scheduler.current;
  while (true) {
    (*scheduler.body)();
    if (scheduler.run == GridRun::kUpToTheWait) Fault("a dependent kernel ends without its wait");
    self.finished = true;
    SwitchTo(self.next);
  }
}

void Prepare(int index) {
  Fiber& fiber = scheduler.threads[index];
  if (fiber.stack == nullptr) {
    fiber.stack = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (fiber.stack == MAP_FAILED || mprotect(fiber.stack, 4096, PROT_NONE) != 0)
      Fault("no memory for a stack");
  }
  if (std::exchange(fiber.abandoned, false) || fiber.resume == nullptr) {
    // Staggered, so that the tops of the stacks do not all share one set of the cache.
    const size_t size = kStackBytes - index % kLanes * 1088;
    fiber.resume = context::make_fcontext(static_cast<std::byte*>(fiber.stack) + size, size, Serve);
  }
  fiber.has_awaited = false;
  fiber.index = index;
  fiber.finished = false;
  fiber.copies.clear();
  fiber.groups = 0;
}

// Runs until every lane has finished or waits at the block's barrier. Returns whether any waits.
bool RunWarp(Fiber* lanes) {
  const auto order = static_cast<int>(scheduler.random() % kLanes);
  Fiber* first = &scheduler.host;
  for (int turn = 0; turn < kLanes; ++turn) {
    Fiber& lane = lanes[turn ^ order];
    if (!lane.finished) lane.next = std::exchange(first, &lane);
  }
  while (first != &scheduler.host) {
    SwitchTo(first);
    std::array<Operands*, kLanes> operands;
    int finished = 0;
    int in_step = 0;
    int at_barrier = 0;
    for (int lane = 0; lane < kLanes; ++lane) {
      operands[lane] = lanes[lane].operands;
      finished += lanes[lane].finished ? 1 : 0;
      in_step += !lanes[lane].finished && lanes[lane].meeting == lanes[0].meeting ? 1 : 0;
      at_barrier += !lanes[lane].finished && lanes[lane].meeting == Meeting::kBlock ? 1 : 0;
    }
    if (finished + at_barrier == kLanes) return at_barrier > 0;
    if (in_step < kLanes) Fault("only some lanes take part in a warp operation");
    Perform(lanes[0].meeting, operands);
  }
  return false;
}

void RunBlock(std::vector<int>& warps) {
  for (int index = 0; index < running.block_threads; ++index) Prepare(index);
  if (running.shared_bytes > 0) std::memset(running.shared, 0xFF, running.shared_bytes);
  for (bool waiting = true; waiting;) {
    waiting = false;
    std::ranges::shuffle(warps, scheduler.random);
    for (const int warp : warps) waiting |= RunWarp(&scheduler.threads[warp * kLanes]);
  }
}

}  // namespace

uint64_t RunGrid(std::array<int, 3> blocks, int threads, size_t shared_bytes,
                 const std::function<void()>& body, GridRun run) {
  if (threads % kLanes != 0) Fault("a block is not made of whole warps");
  std::vector<std::byte> shared(shared_bytes);
  running = {.block_threads = threads,
             .grid_x = blocks[0],
             .shared = shared.data(),
             .shared_bytes = shared_bytes};
  scheduler.body = &body;
  scheduler.run = run;
  scheduler.early_copies = 0;
  std::vector<int> warps(threads / kLanes);
  std::iota(warps.begin(), warps.end(), 0);
  std::vector<int> order(blocks[0] * blocks[1] * blocks[2]);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, scheduler.random);
  for (const int block : order) {
    running.block[0] = block % blocks[0];
    running.block[1] = block / blocks[0] % blocks[1];
    running.block[2] = block / blocks[0] / blocks[1];
    RunBlock(warps);
  }
  return scheduler.early_copies;
}

void AwaitEarlierKernels() {
  Fiber& self = *scheduler.current;
  if (std::exchange(self.has_awaited, true)) return;
  for (const Copy& copy : self.copies) {
    const std::string_view bytes(reinterpret_cast<const char*>(copy.bytes.data()), kCopyBytes);
    scheduler.early_copies += std::hash<std::string_view>()(bytes);
  }
  if (scheduler.run == GridRun::kWhole) return;
  self.finished = self.abandoned = true;
  SwitchTo(self.next);
}

void Meet(Meeting meeting, Operands* operands) {
  Fiber& self = *scheduler.current;
  self.meeting = meeting;
  self.operands = operands;
  SwitchTo(self.next);
}

void CheckSharedRow(const void* row) {
  const uintptr_t offset =
      reinterpret_cast<uintptr_t>(row) - reinterpret_cast<uintptr_t>(running.shared);
  if (offset % kCopyBytes != 0 || offset >= running.shared_bytes / kCopyBytes * kCopyBytes) {
    Fault("an address is not that of 16 aligned bytes of shared memory");
  }
}

void StartCopy(void* to, const void* sixteen_bytes) {
  CheckSharedRow(to);
  Fiber& self = *scheduler.current;
  std::memcpy(self.copies.emplace_back(to, self.groups).bytes.data(), sixteen_bytes, kCopyBytes);
  std::memset(to, 0xFF, kCopyBytes);
}

void CommitCopies() { ++scheduler.current->groups; }

void WaitForCopies(int pending) {
  Fiber& self = *scheduler.current;
  auto copy = self.copies.begin();
  for (; copy != self.copies.end() && copy->group < self.groups - pending; ++copy) {
    std::memcpy(copy->to, copy->bytes.data(), kCopyBytes);
  }
  self.copies.erase(self.copies.begin(), copy);
}

void Fault(std::string_view message) {
  std::fprintf(stderr, "emulated GPU fault: %.*s\n", static_cast<int>(message.size()),
               message.data());
  std::_Exit(EXIT_FAILURE);
}

}  // namespace tandem::emulator
