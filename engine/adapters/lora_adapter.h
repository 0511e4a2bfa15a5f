#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace tandem {

// What an adapter does to one linear module: W x becomes W x + scale * B * A * x.
struct LoraModule {
  bool operator==(const LoraModule&) const = default;

  int inputs() const { return static_cast<int>(a.size()) / rank; }
  int outputs() const { return static_cast<int>(b.size()) / rank; }

  std::string name;  // As the base model has it, such as "model.layers.0.self_attn.q_proj".
  int rank = 1;
  float scale = 1;
  std::vector<float> a;  // [rank, inputs]
  std::vector<float> b;  // [outputs, rank]
};

// A LoRA adapter, whole in the host's memory. It belongs to no model until an engine loads it.
struct LoraAdapter {
  static constexpr int kMaxRank = 512;

  // Reads a folder as PEFT saves it, and refuses by name whatever else than plain LoRA it holds.
  // The error is NotFound only if there is no such folder, or no config in it. Thread-safe.
  static absl::StatusOr<LoraAdapter> Read(const std::filesystem::path& folder);

  int max_rank() const;

  std::vector<LoraModule> modules;  // In the order of their names.
  // 32 hexadecimal digits, from all of `modules`. So it follows the values, and not their files.
  std::string hash;
};

}  // namespace tandem
