#pragma once

namespace tandem {

class RecurrentOps {
 public:
  virtual ~RecurrentOps() = default;
};

}  // namespace tandem
