#pragma once

// Conversions between the types in sampling/ and the messages of worker.proto.

#include <span>
#include <string>
#include <vector>

#include "proto/sampling/policy_state.h"
#include "proto/sampling/row.h"
#include "tandem/v1/worker.pb.h"

namespace tandem {

v1::Policy ToWire(const SamplingSettings& settings);
SamplingSettings FromWire(const v1::Policy& policy);

v1::Row ToWire(const ProcessedRow& row, int position, double mu);
ProcessedRow FromWire(const v1::Row& row);

std::string MaskToWire(std::span<const uint32_t> mask);
std::vector<uint32_t> MaskFromWire(const std::string& words);

// An order to go on from `committed`, with the policy in `state`. The caller must add its
// max_tokens and its credit.
v1::OpenOrder Opening(std::span<const TokenId> prompt, std::span<const TokenId> committed,
                      const PolicyState& state);

}  // namespace tandem
