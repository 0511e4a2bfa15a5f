#include "engine/models/architecture.h"

namespace tandem {

std::span<const Architecture> LatentArchitectures() { return {}; }

}  // namespace tandem
