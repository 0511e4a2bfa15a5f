// tandem-worker: holds a model's weights and cache, and returns processed logits to routers.

#include <string>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "engine/load.h"
#include "proto/serving.h"
#include "proto/support/flags.h"
#include "proto/support/model_location.h"
#include "worker/device.h"
#include "worker/service.h"

namespace tandem {
namespace {

struct Flags {
  ModelReference model;
  std::string host = "127.0.0.1";
  int port = 0;
  DeviceOptions device;
  std::string dtype = "auto";
  EngineLimits limits;
};

void Declare(CLI::App& app, Flags& flags) {
  const CLI::Range tokens(1, 1 << 26);
  app.add_option("--model", flags.model.name, "A Hugging Face folder or hub name")->required();
  app.add_option("--revision", flags.model.revision, "A branch, tag or commit on the hub");
  app.add_option("--host", flags.host, "The address to listen on")->capture_default_str();
  app.add_option("--port", flags.port, "The port to listen on; 0 picks a free one")
      ->required()
      ->check(CLI::Range(0, 65535));
  app.add_option("--device", flags.device.device, "Where the model runs")
      ->check(CLI::IsMember({"auto", "cpu", "cuda"}));
  app.add_option("--dtype", flags.dtype,
                 "auto keeps weights as stored, with a bfloat16 cache; float32 rounds nothing; "
                 "bfloat16 rounds the weights too")
      ->check(CLI::IsMember({"auto", "float32", "bfloat16"}));
  app.add_option("--threads", flags.device.threads, "Compute threads (default: one for each core)")
      ->check(CLI::Range(1, 1024));
  app.add_option("--gpu-memory-fraction", flags.device.gpu_memory_fraction,
                 "The share of a GPU's memory that may be in use once the cache is allocated")
      ->capture_default_str()
      ->check(CLI::Range(0.01, 1.0));
  app.add_option(
      "--cuda-module", flags.device.cuda_module,
      "The CUDA backend's library (default: ../lib/libtandem_cuda.so from this program)");
  app.add_option("--context", flags.limits.context_length,
                 "The longest sequence (default: the model's)")
      ->check(tokens);
  app.add_option("--cache-tokens", flags.limits.cache_tokens,
                 "Cache size (default: what is free on a GPU; on the CPU, 16 contexts or half the "
                 "free memory, whichever is less)")
      ->check(tokens);
  app.add_option("--max-batch-tokens", flags.limits.max_batch_tokens, "The most rows in one pass")
      ->capture_default_str()
      ->check(CLI::Range(1, 1 << 16));
}

absl::StatusOr<LoadedEngine> Load(const Flags& flags) {
  DeviceOptions wanted = flags.device;
  if (flags.dtype == "float32") wanted.precision = Precision::kFloat32;
  ASSIGN_OR_RETURN(const OpenedDevice device, OpenDevice(wanted));
  ASSIGN_OR_RETURN(const std::filesystem::path folder, LocateModel(flags.model, ModelFiles::kAll));
  LoadOptions options = {.limits = flags.limits};
  if (flags.dtype == "bfloat16") options.matrix_type = DType::kBFloat16;
  options.limits.fill_memory = device.is_gpu;
  return LoadEngine(folder, device.backend, options);
}

absl::Status Serve(const Flags& flags) {
  ASSIGN_OR_RETURN(const LoadedEngine loaded, Load(flags));
  const EngineInfo& info = loaded.engine->info();
  LOG(INFO) << info.architecture << " as " << loaded.numeric_class << ": context "
            << info.context_length << ", cache " << info.cache_tokens << " tokens";
  WorkerService service(loaded);
  ASSIGN_OR_RETURN(const Listener listener,
                   Listen(flags.host, flags.port, service, kMaxSessionMessageBytes));
  listener.AnnounceAndServe();
  return absl::OkStatus();
}

}  // namespace
}  // namespace tandem

int main(int argc, char** argv) {
  CLI::App app("Holds a model's weights and cache, and returns processed logits to routers.");
  tandem::Flags flags;
  tandem::Declare(app, flags);
  if (const std::optional<int> code = tandem::ParseFlags(app, argc, argv)) return *code;
  tandem::InitLogging();
  return tandem::ExitCode(tandem::Serve(flags));
}
