#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "proto/model_files/model_identity.h"
#include "proto/sampling/sampling_settings.h"
#include "router/request/trainer_defaults.h"
#include "router/sampling/checkpoint_defaults.h"
#include "router/text/output/output_format.h"
#include "router/text/template/chat_template.h"
#include "router/text/tokenizer/tokenizer.h"

namespace tandem {

struct ServedModelOptions {
  std::string name;
  std::filesystem::path chat_template;  // Empty for the checkpoint's own.
  bool allow_special_tokens = false;    // Whether those typed in a chat message count as such.
  bool ngram_drafts = false;
  TrainerDefaults trainer;
  std::string default_adapter;  // For requests that name no model. Empty is the base.
};

// All that a router knows of its model: everything but the weights.
struct ServedModel {
  static absl::StatusOr<ServedModel> Load(const std::filesystem::path& folder,
                                          const ServedModelOptions& options);

  // Fails, naming `field`, if an id is outside the vocabulary.
  absl::StatusOr<std::vector<TokenId>> CheckIds(absl::Span<const uint32_t> ids,
                                                std::string_view field) const;

  ServedModelOptions options;
  ModelIdentity identity;
  std::string hub_commit;  // Empty unless the folder is a snapshot from the hub.
  int vocab_size = 0;
  // The config's, if it says. It stands in for the replicas' context until one is ready.
  int max_positions = 1 << 19;
  std::unique_ptr<Tokenizer> tokenizer;
  // A model with no usable template still serves raw prompts; chats get this error.
  absl::StatusOr<std::unique_ptr<ChatTemplate>> chat_template;
  OutputFormat output_format;
  std::vector<TokenId> end_tokens;
  SamplingSettings sampling_defaults;
  OutputDefaults output_defaults;
  std::string text_hash;  // Of all the above that can change an answer.
};

}  // namespace tandem
