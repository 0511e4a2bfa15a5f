#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

struct CUstream_st;

namespace tandem::cuda {

class ProgressCounter;
class Queue;

struct LaunchShape {
  int x = 1;  // Blocks. A grid without any is skipped.
  int y = 1;  // At most 65,535, like z.
  int z = 1;
  int threads = 256;
  int shared_bytes = 0;
};

struct CallPlace {
  CUstream_st* stream;
  bool dependent;  // As in Command.
};

// Enqueues a library's work, and returns null or the text of an error.
using LibraryCall = const char* (*)(const void* params, CallPlace place);

// A kernel or a library call. In a list of commands, its parameters follow it.
struct Command {
  const void* kernel = nullptr;
  LibraryCall call = nullptr;
  LaunchShape shape;
  uint16_t params_bytes = 0;
  // If not 0, the kernel may start before the one before it has ended; see LetLaterKernelsStart.
  uint16_t dependent = 0;
};

inline constexpr size_t kMaxParamsBytes = 2048;

// Equal commands must have equal bytes.
template <class Params>
void ClearPadding([[maybe_unused]] Params& params) {
#if __has_builtin(__builtin_clear_padding)
  __builtin_clear_padding(&params);
#endif
}

void EnqueueKernel(const void* kernel, const LaunchShape& shape, void* params, Queue& queue);

// Enqueues each command of the list, up to the first failure. If there is a `progress`, the device
// raises it about once in each layer.
void Enqueue(std::string_view commands, Queue& queue, ProgressCounter* progress);

}  // namespace tandem::cuda
