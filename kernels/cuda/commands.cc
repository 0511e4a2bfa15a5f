#include "kernels/cuda/commands.h"

#include <array>
#include <cstring>

#include "kernels/cuda/progress.h"
#include "kernels/cuda/queue.h"

namespace tandem::cuda {
namespace {

// A dense layer takes 6 to 9 commands, and a rise about two microseconds.
constexpr int kCommandsPerRise = 9;

void EnqueueDependentKernel(const Command& command, void* params, Queue& queue) {
  const LaunchShape& shape = command.shape;
  cudaLaunchAttribute attribute = {.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  attribute.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {.gridDim = dim3(shape.x, shape.y, shape.z),
                                     .blockDim = dim3(shape.threads),
                                     .dynamicSmemBytes = static_cast<size_t>(shape.shared_bytes),
                                     .stream = queue.stream(),
                                     .attrs = &attribute,
                                     .numAttrs = 1};
  queue.Check(cudaLaunchKernelExC(&config, command.kernel, &params), "launching a kernel");
}

}  // namespace

void EnqueueKernel(const void* kernel, const LaunchShape& shape, void* params, Queue& queue) {
  queue.Check(cudaLaunchKernel(kernel, dim3(shape.x, shape.y, shape.z), dim3(shape.threads),
                               &params, shape.shared_bytes, queue.stream()),
              "launching a kernel");
}

void Enqueue(std::string_view commands, Queue& queue, ProgressCounter* progress) {
  for (int count = 1; !commands.empty() && queue.ok(); ++count) {
    Command command;
    alignas(16) std::array<std::byte, kMaxParamsBytes> params;
    std::memcpy(&command, commands.data(), sizeof(command));
    std::memcpy(params.data(), commands.data() + sizeof(command), command.params_bytes);
    commands.remove_prefix(sizeof(command) + command.params_bytes);
    const CallPlace place = {queue.stream(), command.dependent != 0};
    if (command.call != nullptr) {
      if (const char* error = command.call(params.data(), place)) queue.Fail(error);
    } else if (place.dependent) {
      EnqueueDependentKernel(command, params.data(), queue);
    } else {
      EnqueueKernel(command.kernel, command.shape, params.data(), queue);
    }
    if (progress != nullptr && count % kCommandsPerRise == 0) progress->EnqueueRise();
  }
}

}  // namespace tandem::cuda
