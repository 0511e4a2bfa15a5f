#pragma once

#include <cstddef>
#include <string>

#include "absl/strings/cord.h"
#include "router/api/dialect/completion_request.h"
#include "router/api/openai/logprobs_writer.h"
#include "tandem/v1/inference.pb.h"

namespace tandem {

// Writes what trainers read of one choice, in vLLM's forms, as its pieces come. Each Move method
// appends members to an unclosed object, if the request has asked for them.
class ReadoutsWriter {
 public:
  // `options` must outlive it.
  explicit ReadoutsWriter(const ReplyOptions& options) : options_(&options) {}

  // For a choice whose prompt_logprobs the reply will have. Call it before Add.
  void BeginPromptLogprobs() { prompt_logprobs_.Add("null"); }
  void Add(const v1::GenerateResponse& piece);

  // `sampling_mask`, `routed_experts` and `weight_versions`, of what has been added since the last
  // call.
  void MoveOutputTo(absl::Cord& json);
  void MovePromptLogprobsTo(absl::Cord& json);
  size_t bytes() const;

 private:
  void AddPromptLogprob(const v1::Token& token);
  // A NumPy file of the experts since the last call.
  std::string TakeExpertsFile();

  const ReplyOptions* options_;
  JsonArrayText prompt_logprobs_;
  JsonArrayText sampling_masks_;
  // The shape of the experts, which their first piece gives.
  size_t layers_ = 0;
  size_t experts_per_token_ = 0;
  size_t id_bytes_ = 1;
  std::string expert_ids_;                  // Little-endian.
  std::string weight_version_ = "default";  // vLLM's name for the weights of the start.
  size_t tokens_ = 0;
  size_t moved_tokens_ = 0;
};

}  // namespace tandem
