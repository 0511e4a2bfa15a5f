#pragma once

#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/checkpoint/part.h"
#include "kernels/ops/adapters.h"

namespace tandem {

struct LoraAdapter;

// A matrix of a model that adapters may update, and where its rows came from. A rank's matrix has
// only its share of them, and an update then takes the same share of the rows of B.
struct AdaptableProduct {
  // Consecutive rows of the matrix that are rows of one module.
  struct Source {
    bool operator==(const Source&) const = default;

    std::string module;  // Without the prefixes that wrappers add.
    std::vector<Slice> rows;
  };

  // `parts` name modules.
  static AdaptableProduct Of(std::span<const Part> parts, int columns);

  bool operator==(const AdaptableProduct&) const = default;

  int columns = 0;
  std::vector<Source> sources;  // At most kMaxUpdates.
  bool held = true;             // False in another pipeline stage.
};

// What the adapter does to each product that is held. The result points into `adapter`. It refuses
// a module that is in no product, or that has another shape there.
absl::StatusOr<AdapterUpdates> FitAdapter(const LoraAdapter& adapter,
                                          std::span<const AdaptableProduct> products);

}  // namespace tandem
