#include "proto/wire.h"

#include <bit>
#include <cstring>

namespace tandem {

static_assert(std::endian::native == std::endian::little, "masks are copied as they lie in memory");

v1::Policy ToWire(const SamplingSettings& settings) {
  v1::Policy policy;
  policy.set_temperature(settings.temperature);
  policy.set_top_k(settings.top_k);
  policy.set_top_p(settings.top_p);
  policy.set_min_p(settings.min_p);
  policy.set_repeat_penalty(settings.penalties.repeat);
  policy.set_frequency_penalty(settings.penalties.frequency);
  policy.set_presence_penalty(settings.penalties.presence);
  policy.set_repeat_last_n(settings.penalties.last_n);
  policy.set_penalize_prompt(settings.penalties.include_prompt);
  for (const auto [token, bias] : settings.logit_bias) (*policy.mutable_logit_bias())[token] = bias;
  if (settings.mirostat) {
    policy.set_mirostat(true);
    policy.set_tau(settings.mirostat->tau);
    policy.set_eta(settings.mirostat->eta);
  }
  return policy;
}

SamplingSettings FromWire(const v1::Policy& policy) {
  SamplingSettings settings = {.temperature = policy.temperature(),
                               .top_k = policy.top_k(),
                               .top_p = policy.top_p(),
                               .min_p = policy.min_p(),
                               .penalties = {.repeat = policy.repeat_penalty(),
                                             .frequency = policy.frequency_penalty(),
                                             .presence = policy.presence_penalty(),
                                             .last_n = policy.repeat_last_n(),
                                             .include_prompt = policy.penalize_prompt()}};
  for (const auto& [token, bias] : policy.logit_bias()) {
    settings.logit_bias.push_back({static_cast<TokenId>(token), bias});
  }
  if (policy.mirostat()) settings.mirostat = MirostatSettings{policy.tau(), policy.eta()};
  return settings;
}

v1::Row ToWire(const ProcessedRow& row, int position, double mu) {
  v1::Row wire;
  wire.set_position(position);
  wire.set_lse(row.lse);
  wire.set_bound(row.bound);
  wire.set_mu(mu);
  wire.set_rank(row.rank);
  for (const Candidate& candidate : row.candidates) {
    v1::RowToken& token = *wire.add_candidates();
    token.set_id(candidate.token);
    token.set_z(candidate.z);
    token.set_logprob(candidate.logprob);
  }
  for (const TokenLogprob& top : row.top) {
    v1::RowToken& token = *wire.add_top();
    token.set_id(top.token);
    token.set_logprob(top.logprob);
  }
  return wire;
}

ProcessedRow FromWire(const v1::Row& row) {
  ProcessedRow processed = {
      .lse = row.lse(), .bound = row.bound(), .rank = static_cast<int>(row.rank())};
  for (const v1::RowToken& token : row.candidates()) {
    processed.candidates.push_back({static_cast<TokenId>(token.id()), token.z(), token.logprob()});
  }
  for (const v1::RowToken& token : row.top()) {
    processed.top.push_back({static_cast<TokenId>(token.id()), token.logprob()});
  }
  return processed;
}

std::string MaskToWire(std::span<const uint32_t> mask) {
  return {reinterpret_cast<const char*>(mask.data()), mask.size_bytes()};
}

std::vector<uint32_t> MaskFromWire(const std::string& words) {
  std::vector<uint32_t> mask(words.size() / sizeof(uint32_t));
  if (!mask.empty()) std::memcpy(mask.data(), words.data(), mask.size() * sizeof(uint32_t));
  return mask;
}

v1::OpenOrder Opening(std::span<const TokenId> prompt, std::span<const TokenId> committed,
                      const PolicyState& state) {
  v1::OpenOrder order;
  order.mutable_prompt()->Add(prompt.begin(), prompt.end());
  order.mutable_committed()->Add(committed.begin(), committed.end());
  *order.mutable_policy() = ToWire(state.settings());
  order.set_seed(state.noise().seed);
  order.set_choice(state.noise().choice);
  order.set_mu(state.mu());
  order.set_candidates(kDefaultCandidates);
  return order;
}

}  // namespace tandem
