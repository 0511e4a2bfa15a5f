#pragma once

namespace tandem {

class LatentOps {
 public:
  virtual ~LatentOps() = default;
};

}  // namespace tandem
