// tandem-worker: holds a model's weights and cache, and returns processed logits to routers.

#include <iostream>
#include <string>
#include <vector>

#include "absl/log/globals.h"
#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "engine/load.h"
#include "proto/model_files/model_location.h"
#include "proto/runtime/command_line.h"
#include "proto/runtime/logging.h"
#include "proto/runtime/serving.h"
#include "proto/runtime/serving_flags.h"
#include "worker/capture.h"
#include "worker/device.h"
#include "worker/kernel_flags.h"
#include "worker/plan.h"
#include "worker/run.h"

namespace tandem {
namespace {

struct Flags {
  ModelReference model;
  ModelReference draft;
  std::vector<std::string> lora_modules;
  std::string updates_dir;
  CaptureOptions capture;
  ServingFlags serving;
  RankOptions ranks;
  DeviceOptions device;
  KernelFlags kernels;
  int first_gpu = 0;
  std::string dtype = "auto";
  std::string quantize;
  std::string kv_cache_dtype = "auto";
  EngineLimits limits = {.max_batch_tokens = 0};
  bool synthetic_weights = false;
  bool plan = false;
  double plan_gib = 0;
};

void DeclareFlags(CLI::App& app, Flags& flags) {
  const CLI::Range tokens(1, 1 << 26);
  app.add_option("--model", flags.model.name, "A Hugging Face folder or hub name, or a GGUF file");
  app.add_option("--revision", flags.model.revision, "A branch, tag or commit on the hub");
  app.add_option("--host", flags.ranks.host, "The address to listen on")->capture_default_str();
  app.add_option("--port", flags.ranks.port,
                 "The port to listen on; 0 picks a free one. Only rank 0 needs it")
      ->check(CLI::Range(0, 65535));
  app.add_option("--device", flags.device.device, "Where the model runs")
      ->check(CLI::IsMember({"auto", "cpu", "cuda"}));
  app.add_option("--dtype", flags.dtype,
                 "auto keeps weights as stored, with a bfloat16 cache; float32 rounds nothing; "
                 "bfloat16 rounds the weights too")
      ->check(CLI::IsMember({"auto", "float32", "bfloat16"}));
  app.add_option("--quantize", flags.quantize,
                 "Round the matrices to 8 or 4 bits as they are loaded")
      ->check(CLI::IsMember({"int8", "int4"}));
  app.add_option("--kv-cache-dtype", flags.kv_cache_dtype,
                 "fp8 nearly halves the KV cache. It changes answers, and the fingerprint")
      ->check(CLI::IsMember({"auto", "fp8"}));
  app.add_option("--threads", flags.device.threads, "Compute threads (default: one for each core)")
      ->check(CLI::Range(1, 1024));
  app.add_option("--vector-target", flags.device.vector_target,
                 "The CPU's kernels, such as avx2 (default: the fastest that it can run)");
  app.add_option("--first-gpu", flags.first_gpu,
                 "Rank r takes this visible GPU plus r, counting round if there are fewer")
      ->capture_default_str()
      ->check(CLI::Range(0, 1 << 16));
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
  app.add_option("--max-batch-tokens", flags.limits.max_batch_tokens,
                 "The most rows in one pass (default: 512 on the CPU; on a GPU 2048, or 8192 if it "
                 "has 48 GiB for the model)")
      ->check(CLI::Range(1, 1 << 16));
  app.add_option("--max-sequences", flags.limits.max_sequences,
                 "The most that run at once (default: from memory)")
      ->check(CLI::Range(1, 1 << 16));
  app.add_option("--lora-modules", flags.lora_modules,
                 "LoRA adapters that requests can name as their model: PEFT folders or hub names")
      ->type_name("NAME=PATH");
  app.add_option("--updates-dir", flags.updates_dir,
                 "Lets routers load adapters and weights from this folder while serving")
      ->check(CLI::ExistingDirectory)
      ->type_name("DIR");
  CLI::Option* draft =
      app.add_option("--draft", flags.draft.name,
                     "mtp, for the model's own multi-token prediction layer, or a DSpark drafter's "
                     "folder or hub name; for DeepSeek V4, the model's own");
  CLI::Option* capture =
      app.add_option("--capture", flags.capture.folder,
                     "Write the arrays of the drafter's rounds to this folder, and do not serve")
          ->needs(draft);
  CLI::Option* capture_tokens =
      app.add_option("--capture-tokens", flags.capture.tokens, "The token ids to capture over")
          ->delimiter(',');
  capture->needs(capture_tokens);
  capture_tokens->needs(capture);
  app.add_option("--capture-anchors", flags.capture.anchors,
                 "The position among them at which each round starts (default: the last)")
      ->delimiter(',')
      ->needs(capture);
  app.add_flag("--synthetic-weights", flags.synthetic_weights,
               "Run the folder's config.json on seeded random weights, for benchmarks");
  CLI::Option* plan = app.add_flag(
      "--plan", flags.plan, "Print each rank's memory and the tokens of cache, and load nothing");
  app.add_option("--plan-gib", flags.plan_gib, "Plan for GPUs of this size, not for this machine")
      ->needs(plan)
      ->check(CLI::Range(0.001, 1e6));
  app.add_option("--tensor-parallel", flags.ranks.stage_size, "How many processes share each layer")
      ->capture_default_str()
      ->check(CLI::Range(1, RankOptions::kMaxRanks));
  app.add_option("--pipeline-parallel", flags.ranks.stages,
                 "How many stages, each of --tensor-parallel processes, hold a run of the layers")
      ->capture_default_str()
      ->check(CLI::Range(1, RankOptions::kMaxRanks));
  app.add_option("--rank", flags.ranks.rank, "Which of all those processes this is")
      ->capture_default_str()
      ->check(CLI::Range(0, RankOptions::kMaxRanks - 1));
  app.add_option("--leader", flags.ranks.leader, "Where rank 0 waits for the other ranks")
      ->type_name("HOST:PORT");
  app.add_option("--rank-timeout-seconds", flags.ranks.timeout_seconds,
                 "How long a rank may be silent before its group gives up")
      ->capture_default_str()
      ->check(CLI::Range(0.1, 86400.0));
  ServingFlags::AddSeconds(app, "--stall-seconds", flags.ranks.stall_limit,
                           "How long a pass may make no progress before its requests are moved");
  flags.kernels.Declare(app, flags.device);
  flags.serving.Declare(app);
}

absl::Status CheckFlags(const Flags& flags) {
  if (flags.model.name.empty() && !flags.kernels.self_check) {
    return absl::InvalidArgumentError("--model is required");
  }
  if (flags.dtype == "float32" && (flags.kv_cache_dtype == "fp8" || flags.device.fp8_arithmetic)) {
    return absl::InvalidArgumentError(
        "--dtype float32 rounds nothing, so it excludes --kv-cache-dtype fp8 and --fp8-arithmetic");
  }
  return flags.plan || flags.kernels.only_checks() ? absl::OkStatus() : flags.ranks.Check();
}

// A GPU's products need thousands of rows to reach their speed, and the rows' scratch takes up to
// half a megabyte each.
int DefaultBatchTokens(bool on_gpu, size_t memory) {
  if (!on_gpu) return EngineLimits().max_batch_tokens;
  return memory >= size_t{48} << 30 ? 8192 : 2048;
}

// The flags that must be equal on all ranks.
Terms SharedFlags(const Flags& flags, const EngineLimits& limits) {
  const auto count = [](int value) { return value > 0 ? std::to_string(value) : "not given"; };
  return {{"--dtype", flags.dtype},
          {"--quantize", flags.quantize.empty() ? "not given" : flags.quantize},
          {"--kv-cache-dtype", flags.kv_cache_dtype},
          {"--context", count(flags.limits.context_length)},
          {"--cache-tokens", count(flags.limits.cache_tokens)},
          {"--max-sequences", count(flags.limits.max_sequences)},
          {"--synthetic-weights", flags.synthetic_weights ? "given" : "not given"},
          {"--max-batch-tokens", count(limits.max_batch_tokens)}};
}

bool ReadsWeights(const Flags& flags) { return !flags.plan && !flags.synthetic_weights; }

absl::StatusOr<std::filesystem::path> Locate(const ModelReference& model, const Flags& flags) {
  if (model.name.empty()) return std::filesystem::path();
  return LocateModel(model, ReadsWeights(flags) ? ModelFiles::kAll : ModelFiles::kText);
}

// For the model in `folder`, on a device with `memory` bytes to use.
absl::StatusOr<LoadOptions> LoadOptionsFor(const Flags& flags, const std::filesystem::path& folder,
                                           bool on_gpu, size_t memory) {
  LoadOptions options = {.limits = flags.limits,
                         .fp8_cache = flags.kv_cache_dtype == "fp8",
                         .synthetic_weights = !ReadsWeights(flags)};
  if (flags.dtype == "bfloat16") options.matrix_type = DType::kBFloat16;
  if (flags.quantize == "int8") options.matrix_type = DType::kInt8;
  if (flags.quantize == "int4") options.matrix_type = DType::kInt4K;
  options.limits.fill_memory = on_gpu;
  if (options.limits.max_batch_tokens == 0) {
    options.limits.max_batch_tokens = DefaultBatchTokens(on_gpu, memory);
  }
  if (flags.draft.name == "mtp") {
    options.drafts_with_mtp = true;
  } else if (!flags.draft.name.empty() && flags.draft.name == flags.model.name) {
    options.draft = folder;
  } else {
    ASSIGN_OR_RETURN(options.draft, Locate(flags.draft, flags));
  }
  return options;
}

absl::Status Run(const Flags& flags) {
  DeviceOptions wanted = flags.device;
  wanted.gpu = flags.first_gpu + flags.ranks.rank;
  if (flags.dtype == "float32") wanted.precision = Precision::kFloat32;
  ASSIGN_OR_RETURN(const OpenedDevice device, OpenDevice(wanted));
  ASSIGN_OR_RETURN(const std::filesystem::path folder, Locate(flags.model, flags));
  const double planned_bytes = flags.plan_gib * flags.device.gpu_memory_fraction * (1 << 30);
  const size_t memory =
      planned_bytes > 0 ? static_cast<size_t>(planned_bytes) : device.backend->FreeMemory();
  ASSIGN_OR_RETURN(LoadOptions options,
                   LoadOptionsFor(flags, folder, device.is_gpu || planned_bytes > 0, memory));
  const Split split = {flags.ranks.stage_size, flags.ranks.stages};
  if (flags.plan) {
    ASSIGN_OR_RETURN(const std::string text,
                     DescribePlan(folder, *device.backend, options, split, memory));
    std::cout << text;
    return absl::OkStatus();
  }
  if (!flags.kernels.only_checks()) Announce("running on " + device.description);
  if (flags.synthetic_weights) LOG(WARNING) << "the weights are synthetic: answers mean nothing";
  ModelPlan plan;
  if (!folder.empty()) {
    ASSIGN_OR_RETURN(plan, PlanSplit(folder, *device.backend, options, split));
  }
  ASSIGN_OR_RETURN(const KernelCheckOptions check,
                   flags.kernels.CheckOptions(wanted, *device.backend, plan.operations, options));
  if (flags.kernels.only_checks()) {
    return flags.kernels.OnlyCheck(device, check, wanted.experimental_kernels);
  }
  RankOptions ranks = flags.ranks;
  if (ranks.rank == 0) {
    ASSIGN_OR_RETURN(ranks.versions,
                     VersionOptions::Locate(folder, flags.lora_modules, flags.updates_dir));
  }
  ranks.dropped_kernels = ChooseKernels(*device.backend, check);
  ranks.parameters =
      plan.stages[StageOfRank(ranks.rank, split.ranks, split.stages)].weights.parameters;
  ranks.memory_pool = device.memory_pool;
  ranks.admin_port = flags.serving.admin_port;
  ranks.drain_limit = flags.serving.drain_limit;
  ASSIGN_OR_RETURN(ranks.tls, TlsIdentity::Load(flags.serving.cluster_tls, "--cluster-"));
  RoundRecorder recorder(flags.capture, *device.backend);
  if (!flags.capture.folder.empty() && ranks.rank == 0) {
    options.capture = recorder.capture();
    ranks.task = std::bind_front(&RoundRecorder::Run, &recorder);
  }
  return RunRank(ranks, folder, device.backend, options, SharedFlags(flags, options.limits));
}

}  // namespace
}  // namespace tandem

int main(int argc, char** argv) {
  CLI::App app("Holds a model's weights and cache, and returns processed logits to routers.");
  tandem::Flags flags;
  tandem::DeclareFlags(app, flags);
  if (const std::optional<int> code = tandem::ParseFlags(app, argc, argv)) return *code;
  if (!flags.capture.folder.empty()) flags.ranks.port = 0;  // A capture needs no --port.
  if (const absl::Status usage = tandem::CheckFlags(flags); !usage.ok()) {
    return tandem::ReportUsageError({.arguments = {argv + 1, argv + argc}},
                                    absl::StrCat(usage.message(), " (see --help)"));
  }
  tandem::InitLogging(flags.serving.log_format == "json");
  // A check's child would only repeat what its parent has logged.
  if (!flags.kernels.child_kernels.empty()) absl::SetMinLogLevel(absl::LogSeverityAtLeast::kFatal);
  flags.kernels.arguments.assign(argv + 1, argv + argc);
  return tandem::ExitCode(tandem::Run(flags));
}
