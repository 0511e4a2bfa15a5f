#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace tandem {

// What the user called a model: a folder, a GGUF file, or a hub name such as "Qwen/Qwen3-0.6B" or
// "Qwen/Qwen3-0.6B-GGUF:Q8_0".
struct ModelReference {
  std::string name;
  std::string revision = "main";  // A branch, tag or commit; hub names only.
};

enum class ModelFiles {
  kText,     // Configuration, tokenizer and chat template.
  kAll,      // The weights too.
  kAdapter,  // Those of a LoRA adapter, and no others.
};

// Whether `name` is taken as a hub name: it is spelt like one, and is no path on this machine.
bool IsOnHub(std::string_view name);

// Returns the folder that holds `files` of the model, or the GGUF file that stands in for one. A
// hub model that is whole in the Hugging Face cache is used without the network. Otherwise the
// `tandem` program beside this one downloads it, so that routers and workers link no HTTP client. A
// revision that is cached keeps its commit.
absl::StatusOr<std::filesystem::path> LocateModel(const ModelReference& model, ModelFiles files);

// The same, with the caller's own way to fill the cache.
using Downloader = std::function<absl::Status(const ModelReference&, ModelFiles)>;
absl::StatusOr<std::filesystem::path> LocateModel(const ModelReference& model, ModelFiles files,
                                                  const Downloader& download);

// The folder of a LoRA adapter that is given by its path or its hub name.
absl::StatusOr<std::filesystem::path> LocateAdapter(std::string_view name);

}  // namespace tandem
