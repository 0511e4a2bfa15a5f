#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/checkpoint/config.h"
#include "engine/checkpoint/module_names.h"

namespace tandem {

// An adapter_config.json, with the meaning that PEFT gives it. Modules have their full names.
class LoraConfig {
 public:
  // Refuses every setting that asks for other arithmetic than plain LoRA's.
  static absl::StatusOr<LoraConfig> Read(const std::filesystem::path& file);

  // The key because of which PEFT would not adapt the module, or nothing if it would.
  std::string_view KeyThatLeavesOut(std::string_view module) const;
  int RankOf(std::string_view module) const { return ranks_.Of(module); }
  float ScaleOf(std::string_view module) const;

 private:
  // A list of endings of names, or one regular expression for whole names.
  struct Targets {
    static Targets Read(const Config& config, std::string_view key);
    bool Contains(std::string_view module) const;

    bool given = false;
    std::vector<std::string> endings;
    ModuleNames expression;
  };

  // A value, and exceptions of which the first to match wins.
  template <class Value>
  struct ByModule {
    Value Of(std::string_view module) const {
      for (const auto& [modules, value] : exceptions) {
        if (modules.Contains(module)) return value;
      }
      return usual;
    }

    Value usual = 0;
    std::vector<std::pair<ModuleNames, Value>> exceptions;
  };

  Targets targets_;
  Targets excluded_;
  std::vector<int> layers_;  // Empty is all.
  ByModule<int> ranks_;
  ByModule<double> alphas_;
  bool rank_stabilized_ = false;
};

}  // namespace tandem
