#pragma once

#include <cstddef>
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

// Enqueues a library's work on the stream, and returns null or the text of an error.
using LibraryCall = const char* (*)(const void* params, CUstream_st* stream);

// A kernel or a library call. In a list of commands, its parameters follow it.
struct Command {
  const void* kernel = nullptr;
  LibraryCall call = nullptr;
  LaunchShape shape;
  int params_bytes = 0;
};

inline constexpr size_t kMaxParamsBytes = 512;

void EnqueueKernel(const void* kernel, const LaunchShape& shape, void* params, Queue& queue);

// Enqueues each command of the list, up to the first failure. If there is a `progress`, the device
// raises it about once in each layer.
void Enqueue(std::string_view commands, Queue& queue, ProgressCounter* progress);

}  // namespace tandem::cuda
