#include "proto/sampling/process_row.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>

namespace tandem {
namespace {

// Most rows have few tokens near the top, so a search lowers its floor only as far as it must.
constexpr std::array<float, 7> kSearchFloors = {-3, -6, -9, -12, -16, -28, kKeepAll};

bool Adjusts(const RowJob& job) {
  return !job.mask.empty() || !job.seen.empty() || !job.settings->logit_bias.empty();
}

class RowProcessor {
 public:
  RowProcessor(std::span<const float> logits, const RowJob& job, const RowScanner& scanner,
               std::span<float> scratch)
      : logits_(logits), job_(job), scanner_(scanner), z_(scratch) {}

  ProcessedRow Run() {
    const float raw_max = scanner_.Max(logits_);
    if (!std::isfinite(raw_max)) return {.fault = RowFault::kNotFinite};
    if (job_.settings != nullptr) {
      Sample(raw_max);
    } else {
      row_.candidates = {{.token = *job_.given}};
    }
    if (job_.top_logprobs && row_.fault == RowFault::kNone) AddLogprobs(raw_max);
    return std::move(row_);
  }

 private:
  void Sample(float max) {
    std::span<const float> x = logits_;
    if (Adjusts(job_)) {
      Adjust();
      x = z_;
      max = scanner_.Max(x);
      if (!std::isfinite(max)) {
        row_.fault = max == kMinusInfinity ? RowFault::kNothingAllowed : RowFault::kNotFinite;
        return;
      }
    }
    if (job_.settings->temperature == 0) return KeepOnly(scanner_.Find(x, max));

    scanner_.Scale(x, max, job_.settings->temperature, z_.data());
    const float floor = job_.settings->mirostat
                            ? MirostatFloor(scanner_.MassFrom(z_, kKeepAll), job_.mu)
                            : FilterFloor();
    if (floor > 0) return KeepOnly(scanner_.Find(z_, 0));
    row_.lse = LogOfMass(scanner_.MassFrom(z_, floor));
    if (job_.given) {
      const float z = z_[*job_.given];
      row_.candidates = {{.token = *job_.given, .z = z >= floor ? z : kMinusInfinity}};
    } else {
      CandidateList list(job_);
      scanner_.OfferFrom(z_, 0, floor, job_, list);
      list.MoveTo(row_);
    }
    if (lists_sampled()) ListLikeliest(floor, row_.lse);
  }

  bool lists_sampled() const {
    return job_.top_logprobs && job_.sampled_top && job_.settings != nullptr;
  }

  void Adjust() {
    std::ranges::copy(logits_, z_.begin());
    if (!job_.mask.empty()) scanner_.ApplyMask(z_, job_.mask);
    for (const auto [token, bias] : job_.settings->logit_bias) z_[token] += bias;
    const Penalties& penalties = job_.settings->penalties;
    for (const auto [token, count] : job_.seen) {
      z_[token] =
          Penalize(z_[token], count, penalties.repeat, penalties.frequency, penalties.presence);
    }
  }

  void KeepOnly(TokenId best) {
    const TokenId token = job_.given.value_or(best);
    row_.candidates = {{.token = token, .z = token == best ? 0 : kMinusInfinity}};
    if (!lists_sampled()) return;
    if (*job_.top_logprobs > 0) row_.top = {{best, 0}};
    if (job_.ranks && token == best) row_.rank = 1;
  }

  float FilterFloor() {
    const SamplingSettings& settings = *job_.settings;
    float floor = kKeepAll;
    if (settings.top_k > 0 && settings.top_k < z_.size()) floor = TopKFloor(settings.top_k);
    if (settings.top_p < 1) floor = TopPFloor(floor, settings.top_p);
    return std::max(floor, MinPFloor(settings.min_p));
  }

  float TopKFloor(size_t k) {
    for (const float floor : kSearchFloors) {
      scanner_.SortedFrom(z_, floor, sorted_);
      if (sorted_.size() >= k) return sorted_[k - 1];
    }
    return kKeepAll;
  }

  float TopPFloor(float survivors, float top_p) {
    const uint64_t limit = TopPLimit(scanner_.MassFrom(z_, survivors), top_p);
    uint64_t mass = 0;
    size_t counted = 0;
    for (const float floor : kSearchFloors) {
      scanner_.SortedFrom(z_, std::max(floor, survivors), sorted_);
      for (; counted < sorted_.size(); ++counted) {
        mass += Mass(sorted_[counted]);
        if (mass > limit) return sorted_[counted];
      }
    }
    return survivors;
  }

  void AddLogprobs(float raw_max) {
    scanner_.Scale(logits_, raw_max, 1, z_.data());
    const float lse = LogOfMass(scanner_.MassFrom(z_, kKeepAll));
    for (Candidate& candidate : row_.candidates) candidate.logprob = z_[candidate.token] - lse;
    if (!lists_sampled()) ListLikeliest(kKeepAll, lse);
  }

  // Fills in `top` and `rank`, of the tokens whose value in z_ is at or above `floor`.
  void ListLikeliest(float floor, float lse) {
    std::vector<TokenId> tokens;
    if (const TokenId own = row_.candidates[0].token; job_.ranks && z_[own] >= floor) {
      scanner_.TokensFrom(z_, z_[own], tokens);
      const auto is_not_after = [&](TokenId token) { return z_[token] > z_[own] || token <= own; };
      row_.rank = static_cast<int>(std::ranges::count_if(tokens, is_not_after));
    }
    if (*job_.top_logprobs == 0) return;

    scanner_.TokensFrom(z_, std::max(floor, TopKFloor(*job_.top_logprobs)), tokens);
    std::ranges::stable_sort(tokens, [&](TokenId a, TokenId b) { return z_[a] > z_[b]; });
    tokens.resize(std::min<size_t>(tokens.size(), *job_.top_logprobs));
    for (const TokenId token : tokens) row_.top.push_back({token, z_[token] - lse});
  }

  std::span<const float> logits_;
  const RowJob& job_;
  const RowScanner& scanner_;
  std::span<float> z_;
  std::vector<float> sorted_;
  ProcessedRow row_;
};

}  // namespace

void CandidateList::Offer(TokenId token, float z) {
  Insert({z + Gumbel(job_.noise, job_.index, token), {.token = token, .z = z}});
}

void CandidateList::Merge(const CandidateList& later) {
  for (const Entry& entry : later.best_) Insert(entry);
}

void CandidateList::Insert(const Entry& entry) {
  if (entry.score <= threshold()) return;
  if (best_.size() > job_.candidates) {
    std::ranges::pop_heap(best_, {}, &Entry::rank);
    best_.pop_back();
  }
  best_.push_back(entry);
  std::ranges::push_heap(best_, {}, &Entry::rank);
}

double CandidateList::threshold() const {
  return best_.size() > job_.candidates ? best_.front().score : kMinusInfinity;
}

void CandidateList::MoveTo(ProcessedRow& row) const {
  row.bound = threshold();
  std::vector<Entry> sorted = best_;
  std::ranges::sort(sorted, {}, &Entry::rank);
  for (size_t i = 0; i < sorted.size() && i < job_.candidates; ++i) {
    row.candidates.push_back(sorted[i].candidate);
  }
}

float RowScanner::Max(std::span<const float> x) const {
  float max = kMinusInfinity;
  for (const float value : x) {
    if (std::isnan(value)) return value;
    max = std::max(max, value);
  }
  return max;
}

TokenId RowScanner::Find(std::span<const float> x, float value) const {
  return static_cast<TokenId>(std::ranges::find(x, value) - x.begin());
}

void RowScanner::ApplyMask(std::span<float> x, std::span<const uint32_t> mask) const {
  for (size_t token = 0; token < x.size(); ++token) {
    if ((mask[token / 32] >> (token % 32) & 1) == 0) x[token] = kMinusInfinity;
  }
}

void RowScanner::Scale(std::span<const float> x, float max, float temperature, float* z) const {
  for (size_t token = 0; token < x.size(); ++token) z[token] = (x[token] - max) / temperature;
}

uint64_t RowScanner::MassFrom(std::span<const float> z, float floor) const {
  uint64_t mass = 0;
  for (const float value : z) mass += value >= floor ? Mass(value) : 0;
  return mass;
}

void RowScanner::SortedFrom(std::span<const float> z, float floor,
                            std::vector<float>& values) const {
  values.clear();
  std::ranges::copy_if(z, std::back_inserter(values), [&](float value) { return value >= floor; });
  std::ranges::sort(values, std::greater());
}

void RowScanner::TokensFrom(std::span<const float> z, float floor,
                            std::vector<TokenId>& tokens) const {
  tokens.clear();
  for (TokenId token = 0; token < z.size(); ++token) {
    if (z[token] >= floor) tokens.push_back(token);
  }
}

void RowScanner::OfferFrom(std::span<const float> z, TokenId first, float floor,
                           const RowJob& /*job*/, CandidateList& list) const {
  for (TokenId token = first; token < z.size(); ++token) {
    if (z[token] >= floor) list.Offer(token, z[token]);
  }
}

ProcessedRow ProcessRow(std::span<const float> logits, const RowJob& job,
                        const RowScanner& scanner) {
  thread_local std::vector<float> scratch;
  scratch.resize(logits.size());
  return RowProcessor(logits, job, scanner, scratch).Run();
}

}  // namespace tandem
