#include "router/text/output/special_markers.h"

#include <algorithm>
#include <optional>
#include <string_view>
#include <utility>

#include "absl/strings/str_format.h"
#include "router/text/tokenizer/unicode.h"

namespace tandem {
namespace {

// Each kind of vocabulary has its own name for a byte.
std::optional<TokenId> FindByte(std::string_view byte, const Tokenizer& tokenizer) {
  for (const std::string& name : {std::string(byte), SpellBytes(byte),
                                  absl::StrFormat("<0x%02X>", static_cast<uint8_t>(byte[0]))}) {
    const std::optional<TokenId> token = tokenizer.Find(name);
    if (token && tokenizer.Piece(*token) == byte) return token;
  }
  return std::nullopt;
}

std::vector<TokenId> Spell(std::string_view marker, const Tokenizer& tokenizer) {
  std::vector<TokenId> spelling;
  for (size_t i = 0; i < marker.size(); ++i) {
    const std::optional<TokenId> token = FindByte(marker.substr(i, 1), tokenizer);
    if (!token) return {};
    spelling.push_back(*token);
  }
  return spelling;
}

}  // namespace

class SpecialMarkers::Grammar final : public GrammarState {
 public:
  Grammar(SpecialMarkers markers, std::unique_ptr<GrammarState> inner)
      : markers_(std::move(markers)), inner_(std::move(inner)) {}

  std::vector<uint32_t> Mask() override {
    std::vector<uint32_t> mask = inner_->Mask();
    for (const auto& [token, spelling] : markers_.spellings_) {
      if (token / 32 < mask.size() && CanFollow(spelling)) mask[token / 32] |= 1U << (token % 32);
    }
    return mask;
  }

  bool Accept(TokenId token) override {
    if (inner_->Accept(token)) return true;
    if (!markers_.contains(token)) return false;
    const std::vector<TokenId>& spelling = markers_.spellings_.at(token);
    return CanFollow(spelling) &&
           std::ranges::all_of(spelling, [&](TokenId part) { return inner_->Accept(part); });
  }

  bool complete() const override { return inner_->complete(); }

  absl::Status status() const override { return inner_->status(); }

  std::unique_ptr<GrammarState> Clone() const override {
    return std::make_unique<Grammar>(markers_, inner_->Clone());
  }

 private:
  bool CanFollow(const std::vector<TokenId>& spelling) {
    return !spelling.empty() && inner_->Allows(spelling);
  }

  SpecialMarkers markers_;
  std::unique_ptr<GrammarState> inner_;
};

SpecialMarkers::SpecialMarkers(const OutputPlan& plan, const Tokenizer& tokenizer) {
  std::vector<std::string_view> markers;
  if (plan.calls) markers = plan.calls->markers();
  if (plan.reasoning != Reasoning::kNone || plan.framing->frames_answer() ||
      plan.framing->has_channels) {
    markers.insert(markers.end(), plan.framing->tokens.begin(), plan.framing->tokens.end());
  }
  for (const std::string_view marker : markers) {
    const std::optional<TokenId> token = tokenizer.Find(marker);
    if (token && tokenizer.IsSpecial(*token)) spellings_[*token] = Spell(marker, tokenizer);
  }
}

std::unique_ptr<GrammarState> SpecialMarkers::AllowIn(std::unique_ptr<GrammarState> grammar) const {
  if (spellings_.empty()) return grammar;
  return std::make_unique<Grammar>(*this, std::move(grammar));
}

}  // namespace tandem
