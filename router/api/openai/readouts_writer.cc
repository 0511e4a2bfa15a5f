#include "router/api/openai/readouts_writer.h"

#include <nlohmann/json.hpp>
#include <ranges>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace tandem {
namespace {

void AppendLittleEndian(size_t value, size_t bytes, std::string& out) {
  for (size_t i = 0; i < bytes; ++i) out += static_cast<char>(value >> 8 * i);
}

// The start of a .npy file of version 1.0, for an array of unsigned integers.
std::string NumpyHeader(size_t item_bytes, std::initializer_list<size_t> shape) {
  constexpr size_t kAlignment = 64;  // Of the data.
  constexpr size_t kLengthBytes = 2;
  std::string header("\x93NUMPY\x01\x00", 8);
  std::string fields =
      absl::StrCat("{'descr': '<u", item_bytes, "', 'fortran_order': False, 'shape': (",
                   absl::StrJoin(shape, ", "), ")}");
  const size_t used = header.size() + kLengthBytes + fields.size();
  fields.append(kAlignment - 1 - used % kAlignment, ' ');
  fields += '\n';
  AppendLittleEndian(fields.size(), kLengthBytes, header);
  return header + fields;
}

}  // namespace

void ReadoutsWriter::Add(const v1::GenerateResponse& piece) {
  if (prompt_logprobs_.bytes() > 0) {
    for (const v1::Token& token : piece.prompt_logprobs()) AddPromptLogprob(token);
  }
  for (const v1::Token& token : piece.tokens()) {
    if (token.sampling_mask().empty()) continue;
    sampling_masks_.Add(absl::StrCat("[", absl::StrJoin(token.sampling_mask(), ","), "]"));
  }
  tokens_ += piece.tokens_size();
  if (!piece.weight_version().empty()) weight_version_ = piece.weight_version();
  const v1::RoutedExperts& experts = piece.routed_experts();
  if (experts.layers() > 0) {
    layers_ = experts.layers();
    experts_per_token_ = experts.experts_per_token();
    id_bytes_ = experts.experts() <= 256 ? 1 : 2;
  }
  for (const uint32_t id : experts.ids()) AppendLittleEndian(id, id_bytes_, expert_ids_);
}

// A map from ids to their scores: the token itself, and then the other alternatives.
void ReadoutsWriter::AddPromptLogprob(const v1::Token& token) {
  std::string entry;
  const auto add = [&](const auto& scored, uint32_t rank) {
    absl::StrAppend(&entry, entry.empty() ? "{\"" : ",\"", scored.id(), R"(":{"logprob":)",
                    LogprobJson(scored.logprob()), R"(,"rank":)", rank, R"(,"decoded_token":)",
                    TokenJson(scored.piece()), "}");
  };
  add(token, token.rank());
  uint32_t rank = 0;
  for (const v1::Alternative& other : token.top() | std::views::take(*options_->prompt_logprobs)) {
    ++rank;
    if (other.id() != token.id()) add(other, rank);
  }
  prompt_logprobs_.Add(entry + '}');
}

std::string ReadoutsWriter::TakeExpertsFile() {
  const size_t positions = expert_ids_.size() / (layers_ * experts_per_token_ * id_bytes_);
  return NumpyHeader(id_bytes_, {positions, layers_, experts_per_token_}) +
         std::exchange(expert_ids_, {});
}

void ReadoutsWriter::MoveOutputTo(absl::Cord& json) {
  if (options_->sampling_masks) {
    json.Append(R"(,"sampling_mask":)");
    if (sampling_masks_.bytes() > 0) {
      sampling_masks_.MoveTo(json);
    } else {
      json.Append("null");
    }
  }
  if (options_->routed_experts) {
    json.Append(R"(,"routed_experts":)");
    json.Append(layers_ > 0 ? absl::StrCat("\"", absl::Base64Escape(TakeExpertsFile()), "\"")
                            : "null");
  }
  if (options_->weight_versions) {
    // An answer never spans two sets of weights, so there is one span.
    const Json span = {{"version", weight_version_},
                       {"start", std::exchange(moved_tokens_, tokens_)},
                       {"end", tokens_}};
    json.Append(absl::StrCat(R"(,"weight_versions":[)", ToText(span), "]"));
  }
}

void ReadoutsWriter::MovePromptLogprobsTo(absl::Cord& json) {
  if (prompt_logprobs_.bytes() == 0) return;
  json.Append(R"(,"prompt_logprobs":)");
  prompt_logprobs_.MoveTo(json);
}

size_t ReadoutsWriter::bytes() const {
  constexpr size_t kExpertCopies = 5;  // The string doubles, and becomes a file and then Base64.
  return prompt_logprobs_.bytes() + sampling_masks_.bytes() + kExpertCopies * expert_ids_.size();
}

}  // namespace tandem
