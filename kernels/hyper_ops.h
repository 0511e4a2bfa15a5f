#pragma once

namespace tandem {

class HyperOps {
 public:
  virtual ~HyperOps() = default;
};

}  // namespace tandem
