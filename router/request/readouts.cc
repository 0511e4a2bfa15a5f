#include "router/request/readouts.h"

#include <algorithm>

namespace tandem {
namespace {

// An id takes one or two bytes, so this keeps a response well under 1 MiB.
constexpr int kMaxExpertIdsInResponse = 64 << 10;

bool Truncates(const SamplingSettings& settings) {
  return settings.temperature == 0 || settings.top_k > 0 || settings.top_p < 1 ||
         settings.min_p > 0 || settings.mirostat;
}

}  // namespace

Readouts::Readouts(const v1::GenerateRequest& request, int prompt_length,
                   const SamplingSettings& settings, bool is_masked)
    : sampled_top_(request.logprobs().sampled()),
      ranks_(request.logprobs().ranks()),
      wants_masks_(request.logprobs().sampling_masks() && (is_masked || Truncates(settings))) {
  if (!request.has_routed_experts_from()) return;
  next_experts_ = request.routed_experts_from();
  // A client that resumes has had the experts of all positions before its last token.
  if (const int resumed = request.resume_tokens_size(); resumed > 0) {
    next_experts_ = prompt_length + resumed - 1;
  }
}

void Readouts::AddTo(v1::OpenOrder& order) const {
  order.set_sampled_top(sampled_top_);
  order.set_ranks(ranks_);
  if (next_experts_) order.set_experts_from(*next_experts_);
}

absl::Status Readouts::TakeExperts(const v1::Row& row, v1::GenerateResponse& response,
                                   absl::FunctionRef<void()> emit) {
  if (!next_experts_) return absl::OkStatus();
  const v1::ChosenExperts& chosen = row.experts();
  const size_t width = size_t{chosen.layers()} * chosen.experts_per_token();
  const uint32_t end = std::max(row.position(), *next_experts_);
  const auto is_unknown = [&](uint32_t id) { return id >= chosen.experts(); };
  const bool has_width = width > 0 && width <= kMaxExpertIdsInResponse &&
                         (ids_per_position_ == 0 || width == ids_per_position_);
  if (!has_width || chosen.first_position() != *next_experts_ ||
      chosen.ids_size() != (end - *next_experts_) * width ||
      std::ranges::any_of(chosen.ids(), is_unknown)) {
    return absl::InternalError("a worker sent a row with the wrong experts");
  }
  if (ids_per_position_ == 0) {
    v1::RoutedExperts& first = *response.mutable_routed_experts();
    first.set_first_position(chosen.first_position());
    first.set_layers(chosen.layers());
    first.set_experts_per_token(chosen.experts_per_token());
    first.set_experts(chosen.experts());
    ids_per_position_ = width;
  }
  for (auto at = chosen.ids().begin(); at != chosen.ids().end(); at += width) {
    if (response.routed_experts().ids_size() + width > kMaxExpertIdsInResponse) emit();
    response.mutable_routed_experts()->mutable_ids()->Add(at, at + width);
  }
  next_experts_ = end;
  return absl::OkStatus();
}

void Readouts::AddMask(const ProcessedRow& row, v1::Token& token) {
  for (const Candidate& kept : row.candidates) token.add_sampling_mask(kept.token);
  std::ranges::sort(*token.mutable_sampling_mask());
}

}  // namespace tandem
