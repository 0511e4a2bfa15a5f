#pragma once

#include "proto/sampling/process_row.h"

namespace tandem::cpu {

// The passes over a row of logits, vectorised for this processor.
const RowScanner& VectorRowScanner();

}  // namespace tandem::cpu
