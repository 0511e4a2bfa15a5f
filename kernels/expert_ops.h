#pragma once

namespace tandem {

class ExpertOps {
 public:
  virtual ~ExpertOps() = default;
};

}  // namespace tandem
