#include "kernels/cuda/commands.h"

#include <array>
#include <cstring>

#include "kernels/cuda/queue.h"

namespace tandem::cuda {

void Enqueue(std::string_view commands, Queue& queue) {
  while (!commands.empty() && queue.ok()) {
    Command command;
    alignas(16) std::array<std::byte, kMaxParamsBytes> params;
    std::memcpy(&command, commands.data(), sizeof(command));
    std::memcpy(params.data(), commands.data() + sizeof(command), command.params_bytes);
    commands.remove_prefix(sizeof(command) + command.params_bytes);
    if (command.call != nullptr) {
      if (const char* error = command.call(params.data(), queue.stream())) queue.Fail(error);
      continue;
    }
    const LaunchShape& shape = command.shape;
    void* arguments = params.data();
    queue.Check(
        cudaLaunchKernel(command.kernel, dim3(shape.x, shape.y, shape.z), dim3(shape.threads),
                         &arguments, shape.shared_bytes, queue.stream()),
        "launching a kernel");
  }
}

}  // namespace tandem::cuda
