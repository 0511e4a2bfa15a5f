#pragma once

// The emulated GPU, as kernels and tests see it. A block's threads are fibers, which switch only at
// barriers and warp operations. It says nothing of speed or of the real memory model.

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string_view>

namespace tandem::emulator {

struct RunningThread {
  int index = 0;
  int block_threads = 0;
  int block[3] = {};
  int grid_x = 0;
  std::byte* shared = nullptr;  // Exactly as large as the launch asked, and NaNs at the start.
  size_t shared_bytes = 0;
};

extern RunningThread running;

enum class Meeting { kBlock, kWarp, kShuffle, kBallot, kMma, kMatrices, kMatricesTransposed };

// What a lane brings to a warp operation, and takes away.
struct Operands {
  uint32_t a[4];
  uint32_t b[2];
  uint32_t result[4];
};

// Returns when all of the warp, or of the block, has come.
void Meet(Meeting meeting, Operands* operands = nullptr);

// A copy spoils its destination at once, and arrives only when it is waited for.
void StartCopy(void* to, const void* sixteen_bytes);
void CommitCopies();
void WaitForCopies(int pending);

// See RunGrid.
void AwaitEarlierKernels();

void CheckSharedRow(const void* row);

using Trampoline = void (*)(const void* kernel, const void* params);
void RegisterKernel(const void* kernel, Trampoline trampoline, size_t params_bytes);

// Ends the process on what hardware would answer with a hang, a fault or undefined results.
[[noreturn]] void Fault(std::string_view message);

// As a kernel's bad address does: no more work runs, and the next wait reports it.
void FaultTheDevice();

// Whether the bytes lie within one live allocation.
bool IsDeviceMemory(const void* address, size_t bytes);
// Queues work that stands in for a library's kernel. Returns null, or the text of an error.
const char* EnqueueLibraryWork(void* stream, std::function<void()> work);

// Totals since the start of the process.
struct Counts {
  int64_t allocations = 0;
  int64_t waits = 0;            // Of the host for the device.
  int64_t kernel_launches = 0;  // Outside graphs.
  int64_t early_starts = 0;     // Of kernels that ran up to their wait before the one before.
  int64_t library_calls = 0;
  int64_t graph_launches = 0;
  int64_t kernels_loaded = 0;  // Each at its first launch.
  int64_t bytes_to_host = 0;
};

Counts& counts();

// Makes the next launch of each kernel its first again.
void UnloadKernels();

// Takes some of the device's memory for good, as the driver and libraries do behind a program's
// back. Returns false if there is too little.
bool TakeMemory(size_t bytes);

struct KernelRun {
  std::array<int, 3> blocks;
  int threads;
  size_t shared_bytes;
};

// Has `observer` called after each kernel has run, until it is replaced.
void ObserveKernels(std::function<void(const KernelRun&)> observer);

// While this is on, kernels are observed but compute nothing, for tests that only count them.
void SkipKernels(bool skip);

// Tells the graphs of a stream apart: 1 while its first is captured, and so on. Otherwise 0.
int CaptureNumber(const void* stream);

}  // namespace tandem::emulator
