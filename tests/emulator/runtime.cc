// The part of the CUDA runtime that Tandem uses, with its limits. Work runs as late as it may, so
// that a missing wait, or host memory that is reused too soon, gives wrong results. A kernel's
// fault shows only at the next wait, and in every call from then on.

#include <cuda_runtime_api.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

#include "tests/emulator/card.h"
#include "tests/emulator/grid.h"
#include "tests/emulator/machine.h"
#include "tests/emulator/memory.h"

using Work = std::function<void()>;

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
struct CUgraph_st {
  std::vector<Work> work;
  bool calls_host = false;
};

struct CUgraphExec_st {
  std::shared_ptr<const CUgraph_st> graph;
};

struct CUstream_st {
  std::deque<Work> pending;
  int64_t done = 0;
  std::unique_ptr<CUgraph_st> capture;
  int captures = 0;
};

struct CUevent_st {
  cudaStream_t stream = nullptr;
  int64_t after = 0;  // So much of the stream's work.
};

namespace tandem::emulator {
namespace {

constexpr size_t kUsualSharedBytes = 48 << 10;
// Device memory that the driver takes by itself. The sizes are of the right order, no more.
constexpr size_t kKernelBytes = 256 << 10;
constexpr size_t kGraphNodeBytes = 8 << 10;

struct Kernel {
  Trampoline trampoline = nullptr;
  size_t params_bytes = 0;
  size_t shared_bytes = kUsualSharedBytes;
  bool loaded = false;
};

struct Device {
  std::recursive_mutex mutex;
  DeviceMemory memory{ChosenCard().memory};
  std::map<const std::byte*, size_t> pinned;
  std::set<const void*> mapped;  // The first pages of the pinned blocks that kernels may touch.
  std::map<const void*, Kernel> kernels;
  std::set<cudaStream_t> streams;
  Counts counts;
  std::function<void(const KernelRun&)> observer;
  bool skips_kernels = false;
  bool faulted = false;              // No work runs any more.
  cudaError_t sticky = cudaSuccess;  // The fault, once the host has been told of it.
};

// Holds the device's lock while it lives.
class Locked {
 public:
  Device* operator->() const { return &Get(); }

 private:
  static Device& Get() {
    static auto* const device = new Device();
    return *device;
  }

  std::lock_guard<std::recursive_mutex> lock_{Get().mutex};
};

void RunUntil(cudaStream_t stream, int64_t done) {
  const Locked device;
  if (stream->done >= done || stream->pending.empty()) return;
  device->memory.SetOpen(true);
  for (; stream->done < done && !stream->pending.empty(); ++stream->done) {
    if (!device->faulted) stream->pending.front()();
    stream->pending.pop_front();
  }
  device->memory.SetOpen(false);
}

void RunAll(cudaStream_t stream) { RunUntil(stream, INT64_MAX); }

// What a call that has waited for the device returns.
cudaError_t NoticeFault() {
  const Locked device;
  if (device->faulted) device->sticky = cudaErrorIllegalAddress;
  return device->sticky;
}

cudaError_t Enqueue(cudaStream_t stream, Work work) {
  const Locked device;
  if (device->sticky != cudaSuccess) return device->sticky;
  if (!device->streams.contains(stream)) return cudaErrorInvalidResourceHandle;
  if (stream->capture != nullptr) {
    stream->capture->work.push_back(std::move(work));
  } else {
    stream->pending.push_back(std::move(work));
  }
  return cudaSuccess;
}

bool Capturing() {
  return std::ranges::any_of(Locked()->streams,
                             [](cudaStream_t s) { return s->capture != nullptr; });
}

bool IsPinned(const void* address, size_t bytes) {
  const auto* first = static_cast<const std::byte*>(address);
  return std::ranges::any_of(Locked()->pinned, [&](const auto& block) {
    return block.first <= first && first + bytes <= block.first + block.second;
  });
}

// A kernel could follow a host pointer here, but not on a GPU.
void RefuseHostPointers(const std::vector<uint64_t>& params) {
  for (const uint64_t word : params) {
    void* page = reinterpret_cast<void*>(word / 4096 * 4096);  // NOLINT(performance-no-int-to-ptr)
    unsigned char resident = 0;
    // A tensor's rows and columns can look like an address too, but with a small low half.
    const bool plausible =
        word >> 44 >= 5 && word >> 47 == 0 && static_cast<uint32_t>(word) > 1 << 16;
    const bool reachable = Locked()->memory.Contains(page) || Locked()->mapped.contains(page);
    if (plausible && !reachable && mincore(page, 1, &resident) == 0) {
      Fault("a kernel's parameters point to the host's memory");
    }
  }
}

// A launch that has been checked, with a copy of its parameters.
struct Launch {
  uint64_t Run(GridRun how) const {
    return RunGrid(
        shape.blocks, shape.threads, shape.shared_bytes,
        [&] { trampoline(function, params.data()); }, how);
  }

  const void* function;
  Trampoline trampoline;
  KernelRun shape;
  std::vector<uint64_t> params;
};

// Runs a dependent kernel up to its wait before the stream's last work, if that has yet to run.
// Returns where the hash of its early copies will be, or null.
std::shared_ptr<uint64_t> StartEarly(const Launch& launch, cudaStream_t stream) {
  const bool capturing = stream->capture != nullptr;
  if (capturing ? stream->capture->work.empty() : stream->pending.empty()) return nullptr;
  Work& last = capturing ? stream->capture->work.back() : stream->pending.back();
  auto early_copies = std::make_shared<uint64_t>();
  last = [=, earlier = last] {
    *early_copies = launch.Run(GridRun::kUpToTheWait);
    ++counts().early_starts;
    earlier();
  };
  return early_copies;
}

cudaError_t LaunchKernel(const void* function, dim3 grid, dim3 block, void** arguments,
                         size_t shared_bytes, cudaStream_t stream, bool dependent) {
  const Locked device;
  Kernel& kernel = device->kernels.at(function);
  if (std::min({grid.x, grid.y, grid.z, block.x}) == 0 || std::max(grid.y, grid.z) > 65535 ||
      block.x > 1024 || block.y * block.z != 1 || shared_bytes > kernel.shared_bytes) {
    return cudaErrorInvalidConfiguration;
  }
  if (!kernel.loaded) {
    if (!TakeMemory(kKernelBytes)) return cudaErrorMemoryAllocation;
    kernel.loaded = true;
    ++counts().kernels_loaded;
  }
  const std::array<int, 3> blocks = {static_cast<int>(grid.x), static_cast<int>(grid.y),
                                     static_cast<int>(grid.z)};
  Launch launch = {function,
                   kernel.trampoline,
                   {blocks, static_cast<int>(block.x), shared_bytes},
                   std::vector<uint64_t>((kernel.params_bytes + 7) / 8)};
  std::memcpy(launch.params.data(), arguments[0], kernel.params_bytes);
  RefuseHostPointers(launch.params);
  if (stream->capture == nullptr) ++counts().kernel_launches;
  const std::shared_ptr<uint64_t> early_copies = dependent ? StartEarly(launch, stream) : nullptr;
  return Enqueue(stream, [launch, early_copies] {
    const Locked inside;
    if (FaultIsDue()) FaultTheDevice();
    if (inside->faulted) return;
    const uint64_t copies = inside->skips_kernels ? 0 : launch.Run(GridRun::kWhole);
    if (early_copies != nullptr && *early_copies != copies) {
      Fault("a dependent kernel reads before its wait what the kernel before it writes");
    }
    if (inside->observer) inside->observer(launch.shape);
  });
}

}  // namespace

void FaultTheDevice() { Locked()->faulted = true; }

bool IsDeviceMemory(const void* address, size_t bytes) {
  return Locked()->memory.Holds(address, bytes);
}

const char* EnqueueLibraryWork(void* stream, std::function<void()> work) {
  ++counts().library_calls;
  const cudaError_t result = Enqueue(static_cast<cudaStream_t>(stream), std::move(work));
  return result == cudaSuccess ? nullptr : cudaGetErrorString(result);
}

void RegisterKernel(const void* kernel, Trampoline trampoline, size_t params_bytes) {
  Locked()->kernels.try_emplace(kernel, trampoline, params_bytes);
}

Counts& counts() { return Locked()->counts; }

void UnloadKernels() {
  const Locked device;
  for (auto& [address, kernel] : device->kernels) {
    if (std::exchange(kernel.loaded, false)) device->memory.GiveBack(kKernelBytes);
  }
}

bool TakeMemory(size_t bytes) { return Locked()->memory.Take(bytes); }

void ObserveKernels(std::function<void(const KernelRun&)> observer) {
  Locked()->observer = std::move(observer);
}

void SkipKernels(bool skip) { Locked()->skips_kernels = skip; }

int CaptureNumber(const void* stream) {
  const auto& own = *static_cast<const CUstream_st*>(stream);
  return own.capture != nullptr ? own.captures : 0;
}

}  // namespace tandem::emulator

using namespace tandem::emulator;

extern "C" {

const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorMemoryAllocation) return "out of memory";
  if (error == cudaErrorIllegalAddress) return "an illegal memory access was encountered";
  return error == cudaErrorInvalidConfiguration ? "invalid configuration" : "invalid argument";
}

cudaError_t cudaGetLastError() { return Locked()->sticky; }

cudaError_t cudaDriverGetVersion(int* version) {
  *version = DriverVersion();
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  if (DriverVersion() < CUDART_VERSION) return cudaErrorInsufficientDriver;
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  *count = visible != nullptr && *visible == '\0' ? 0 : 1;
  return *count == 0 ? cudaErrorNoDevice : cudaSuccess;
}

cudaError_t cudaSetDevice(int device) { return device == 0 ? cudaSuccess : cudaErrorInvalidDevice; }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* facts, int device) {
  const Card& card = ChosenCard();
  *facts = {};
  std::snprintf(facts->name, sizeof(facts->name), "Emulated GPU (%s)", card.name);
  facts->major = card.architecture / 10;
  facts->minor = card.architecture % 10;
  facts->totalGlobalMem = card.memory;
  facts->multiProcessorCount = card.multiprocessors;
  facts->sharedMemPerBlockOptin = card.max_shared_bytes;
  return cudaSetDevice(device);
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = Locked()->memory.available();
  *total = Locked()->memory.capacity();
  return Locked()->sticky;
}

cudaError_t cudaMalloc(void** block, size_t bytes) {
  if (Locked()->sticky != cudaSuccess) return Locked()->sticky;
  if (Capturing()) return cudaErrorStreamCaptureUnsupported;
  ++counts().allocations;
  *block = Locked()->memory.Allocate(bytes);
  return *block != nullptr ? cudaSuccess : cudaErrorMemoryAllocation;
}

cudaError_t cudaFree(void* block) {
  const Locked device;
  for (cudaStream_t stream : device->streams) RunAll(stream);
  if (block != nullptr) device->memory.Free(block);
  return NoticeFault();
}

cudaError_t cudaMallocHost(void** block, size_t bytes) {
  ++counts().allocations;
  *block = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (*block == MAP_FAILED) return cudaErrorMemoryAllocation;
  Locked()->pinned[static_cast<std::byte*>(*block)] = bytes;
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** block, size_t bytes, unsigned flags) {
  const cudaError_t result = cudaMallocHost(block, bytes);
  if (result == cudaSuccess && (flags & cudaHostAllocMapped) != 0) Locked()->mapped.insert(*block);
  return result;
}

cudaError_t cudaHostGetDevicePointer(void** on_device, void* on_host, unsigned /*flags*/) {
  *on_device = on_host;
  return Locked()->mapped.contains(on_host) ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaFreeHost(void* block) {
  Locked()->mapped.erase(block);
  const auto freed = Locked()->pinned.extract(static_cast<std::byte*>(block));
  return freed && munmap(block, freed.mapped()) == 0 ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  if (!Locked()->memory.Holds(to, bytes)) return cudaErrorInvalidValue;
  return Enqueue(stream, [=] { DeviceMemory::Fill(to, value, bytes); });
}

// Stricter than CUDA, which copies pageable memory too, but then waits.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  const auto valid = [&](const void* address, bool on_host) {
    return on_host ? IsPinned(address, bytes) : Locked()->memory.Holds(address, bytes);
  };
  if (!valid(to, kind == cudaMemcpyDeviceToHost) || !valid(from, kind == cudaMemcpyHostToDevice)) {
    return cudaErrorInvalidValue;
  }
  if (kind == cudaMemcpyDeviceToHost) counts().bytes_to_host += bytes;
  return Enqueue(stream, [=] { std::memcpy(to, from, bytes); });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  *stream = new CUstream_st();
  Locked()->streams.insert(*stream);
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  RunAll(stream);
  Locked()->streams.erase(stream);
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (stream->capture != nullptr) return cudaErrorStreamCaptureUnsupported;
  ++counts().waits;
  RunAll(stream);
  return NoticeFault();
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  *event = new CUevent_st();
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  *event = {stream, stream->done + std::ssize(stream->pending)};
  return stream->capture == nullptr ? cudaSuccess : cudaErrorStreamCaptureUnsupported;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  const bool ready = event->stream == nullptr || event->stream->done >= event->after;
  return ready ? Locked()->sticky : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  ++counts().waits;
  if (event->stream != nullptr) RunUntil(event->stream, event->after);
  return NoticeFault();
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value) {
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize ||
      value > ChosenCard().max_shared_bytes) {
    return cudaErrorInvalidValue;
  }
  Locked()->kernels.at(kernel).shared_bytes = value;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t stream) {
  return LaunchKernel(function, grid, block, arguments, shared_bytes, stream, /*dependent=*/false);
}

// Only for a dependent launch.
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* function,
                                void** arguments) {
  if (ChosenCard().architecture < 90 || config->numAttrs != 1 ||
      config->attrs->id != cudaLaunchAttributeProgrammaticStreamSerialization) {
    return cudaErrorInvalidValue;
  }
  return LaunchKernel(function, config->gridDim, config->blockDim, arguments,
                      config->dynamicSmemBytes, config->stream, /*dependent=*/true);
}

// The function may touch the device's memory. Other processes may wait for what it does, so the
// stream is run up to it at once.
cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  const cudaError_t result = Enqueue(stream, [=] { function(data); });
  if (stream->capture != nullptr) {
    stream->capture->calls_host = true;
  } else {
    RunAll(stream);
  }
  return result;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  if (stream->capture != nullptr) return cudaErrorIllegalState;
  stream->capture = std::make_unique<CUgraph_st>();
  ++stream->captures;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  *graph = stream->capture.release();
  return *graph != nullptr ? cudaSuccess : cudaErrorIllegalState;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph,
                                 unsigned long long /*flags*/) {
  if (!TakeMemory(kGraphNodeBytes * graph->work.size())) return cudaErrorMemoryAllocation;
  *executable = new CUgraphExec_st{std::make_shared<CUgraph_st>(*graph)};
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  Locked()->memory.GiveBack(kGraphNodeBytes * executable->graph->work.size());
  delete executable;
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  ++counts().graph_launches;
  const cudaError_t result = Enqueue(stream, [graph = executable->graph] {
    for (const Work& work : graph->work) {
      if (!Locked()->faulted) work();
    }
  });
  if (executable->graph->calls_host) RunAll(stream);
  return result;
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
