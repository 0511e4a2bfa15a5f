#include "engine/models/architecture.h"

namespace tandem {

std::span<const Architecture> DeltaArchitectures() { return {}; }

}  // namespace tandem
