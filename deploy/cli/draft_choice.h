#pragma once

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"

namespace tandem {

inline constexpr char kNgram[] = "ngram";
inline constexpr char kMtp[] = "mtp";

// Where the model that --draft names must run.
struct DraftChoice {
  // Downloads it if need be, and refuses it unless it has the vocabulary of the model in `target`.
  // No name, kNgram or kMtp gives no folder.
  static absl::StatusOr<DraftChoice> Locate(const std::string& name,
                                            const std::filesystem::path& target);

  std::string folder;
  // Whether it runs in the target's workers, as DSpark must. Any other model gets a worker of its
  // own.
  bool beside_target = false;
};

}  // namespace tandem
