#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "engine/draft/capture.h"
#include "engine/engine.h"

namespace tandem {

struct CaptureOptions {
  std::filesystem::path folder;
  std::vector<TokenId> tokens;
  std::vector<int> anchors;  // Positions in `tokens`. None means the last.
};

// Runs greedy rounds of a drafter over given tokens, and saves the arrays of each.
class RoundRecorder {
 public:
  RoundRecorder(CaptureOptions options, Backend& backend)
      : options_(std::move(options)), backend_(backend) {}

  // For LoadOptions. The recorder must outlive the engine's passes.
  DraftCapture capture();
  // Writes ANCHOR.safetensors for each anchor.
  absl::Status Run(Engine& engine);

 private:
  struct Array {
    std::vector<int64_t> shape;
    std::vector<float> values;
  };

  void Record(std::string_view name, Tensor tensor);
  absl::Status Save(const std::filesystem::path& file, const std::vector<TokenId>& ids) const;

  const CaptureOptions options_;
  Backend& backend_;
  std::map<std::string, Array, std::less<>> arrays_;
  absl::Status status_;
};

}  // namespace tandem
