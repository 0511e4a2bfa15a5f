#pragma once

#include <memory>

#include "kernels/backend.h"

namespace tandem {

// The plain twin of every operation: scalar loops in double precision, with nothing rounded.
std::unique_ptr<Backend> NewPlainBackend();

}  // namespace tandem
