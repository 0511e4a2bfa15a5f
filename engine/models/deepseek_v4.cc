#include "engine/models/architecture.h"

namespace tandem {

std::span<const Architecture> HyperArchitectures() { return {}; }

}  // namespace tandem
