#include "router/memory_setup.h"

#include <malloc.h>
#include <pthread.h>

#include <algorithm>
#include <cstdint>
#include <thread>

#include "absl/strings/str_cat.h"
#include "kernels/cpu/host.h"

namespace tandem {
namespace {

// A router that finds more than this free probably shares the machine with workers.
constexpr size_t kAmpleBytes = size_t{4} << 30;

// The address space that the threads of the pools, of the HTTP server and of gRPC will reserve.
size_t BytesOfStacks() {
  const size_t threads = 24 + 4 * std::min(std::thread::hardware_concurrency(), 16U);
  pthread_attr_t defaults;
  size_t stack_bytes = 0;
  pthread_attr_init(&defaults);
  pthread_attr_getstacksize(&defaults, &stack_bytes);
  pthread_attr_destroy(&defaults);
  return threads * stack_bytes;
}

}  // namespace

void TuneAllocator() {
  // By default each of many arenas may come to keep 64 MiB that has been freed. Much lower
  // thresholds would have a template's lists mapped anew each time, which is ten times slower.
  mallopt(M_MMAP_THRESHOLD, 8 << 20);
  mallopt(M_TRIM_THRESHOLD, 16 << 20);
  // An arena also reserves address space that no other can use.
  mallopt(M_ARENA_MAX, cpu::AvailableAddressSpace() == SIZE_MAX ? 8 : 1);
}

absl::StatusOr<size_t> ChooseMemoryBudget(size_t given_mib) {
  if (given_mib > 0) return given_mib << 20;
  const size_t address_space = cpu::AvailableAddressSpace();
  const size_t after_stacks = address_space - std::min(address_space, BytesOfStacks());
  const size_t available = std::min(cpu::AvailableMemory(), after_stacks);
  // The rest is for connections, the grammars' index of the vocabulary, and fragmentation.
  const size_t budget = std::min(available / 4 * 3, std::max(kAmpleBytes, available / 8));
  if (budget >> 20 >= kMinBudgetMib) return budget;
  return absl::ResourceExhaustedError(
      absl::StrCat("the memory limit leaves ", available >> 20,
                   " MiB for requests; raise it, or set --memory-budget-mib"));
}

}  // namespace tandem
