#pragma once

#include "proto/contract/process_row.h"

namespace tandem::cpu {

// The passes over a row of logits, vectorised for this processor.
const RowScanner& VectorRowScanner();

}  // namespace tandem::cpu
