#pragma once

// Where the language model lies in a checkpoint that has a vision or an audio tower beside it.

#include <string>

#include "engine/checkpoint/weight_loader.h"

namespace tandem {

struct TextModelNames {
  std::string prefix;  // Of the embedding, the layers and the last norm.
  std::string head;
};

// Older releases have the first prefix, and newer ones the second.
inline constexpr const char* kOlderTextPrefix = "language_model.model.";
inline constexpr const char* kNewerTextPrefix = "model.language_model.";

// `published` is the family's own prefix, which is taken if no weights say otherwise.
inline TextModelNames FindTextModel(const WeightLoader& loader, const char* published) {
  std::string prefix = published;
  for (const char* tried :
       {published, kOlderTextPrefix, kNewerTextPrefix, "language_model.", "model."}) {
    if (!loader.Has(std::string(tried) + "layers")) continue;
    prefix = tried;
    break;
  }
  const std::string nested_head = "language_model.lm_head";
  return {prefix,
          prefix.starts_with("model.") ? "lm_head" : loader.Spelling({nested_head, "lm_head"})};
}

}  // namespace tandem
