#include "router/api/vllm_probes.h"

#include <nlohmann/json.hpp>
#include <string_view>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "router/api/dialect/json_field.h"

namespace tandem {
namespace {

// The first release of vLLM whose replies to trainers have the forms of ours.
constexpr std::string_view kVllmVersion = "0.32.0";

}  // namespace

// TRL takes the version for vLLM's, and trains without sampling masks if it is low.
HttpReply VersionReply(const v1::GetModelResponse& model, const TrainerDefaults& trainer) {
  const std::string& own = model.tandem_version();
  return {.body = ToText(
              {{"version", trainer.any() ? absl::StrCat(kVllmVersion, "+tandem.", own) : own}})};
}

HttpReply ServerInfoReply(const v1::GetModelResponse& model, const TrainerDefaults& trainer) {
  Json info;
  Json& config = info["vllm_config"];
  Json& served = config["model_config"];
  served["served_model_name"] = model.name();
  served["max_model_len"] = model.context_length();
  const bool is_float32 = absl::StrContains(model.fingerprints(0), "-f32-");
  served["dtype"] = is_float32 ? "torch.float32" : "torch.bfloat16";
  served["logprobs_mode"] = trainer.sampled_logprobs ? "processed_logprobs" : "raw_logprobs";
  served["return_sampling_mask"] = trainer.sampling_masks;
  served["enable_return_routed_experts"] = trainer.routed_experts;
  config["lora_config"] = nullptr;
  if (model.takes_updates()) {
    config["lora_config"] = {{"max_lora_rank", model.max_adapter_rank()},
                             {"max_loras", model.max_adapters()}};
  }
  // Trainers read this to learn whether an adapter reaches all replicas, which here it does.
  config["parallel_config"]["data_parallel_size"] = 1;
  config["weight_transfer_config"] = nullptr;  // No weights are taken over NCCL.
  return {.body = ToText(info)};
}

}  // namespace tandem
