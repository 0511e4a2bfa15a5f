#include "router/text/output/special_markers.h"

#include <algorithm>
#include <optional>
#include <string_view>
#include <utility>

namespace tandem {
namespace {

// Markers are printable ASCII, which every kind of vocabulary spells as itself.
std::vector<TokenId> Spell(std::string_view marker, const Tokenizer& tokenizer) {
  std::vector<TokenId> spelling;
  for (size_t i = 0; i < marker.size(); ++i) {
    const std::optional<TokenId> token = tokenizer.Find(marker.substr(i, 1));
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
      if (token / 32 < mask.size() && After(spelling)) mask[token / 32] |= 1U << (token % 32);
    }
    return mask;
  }

  bool Accept(TokenId token) override {
    if (inner_->Accept(token)) return true;
    if (!markers_.contains(token)) return false;
    std::unique_ptr<GrammarState> next = After(markers_.spellings_.at(token));
    if (!next) return false;
    inner_ = std::move(next);
    return true;
  }

  bool complete() const override { return inner_->complete(); }

  std::unique_ptr<GrammarState> Clone() const override {
    return std::make_unique<Grammar>(markers_, inner_->Clone());
  }

 private:
  // Null if the grammar does not allow all of `spelling`.
  std::unique_ptr<GrammarState> After(const std::vector<TokenId>& spelling) const {
    if (spelling.empty()) return nullptr;
    std::unique_ptr<GrammarState> next = inner_->Clone();
    if (!std::ranges::all_of(spelling, [&](TokenId token) { return next->Accept(token); })) {
      return nullptr;
    }
    return next;
  }

  SpecialMarkers markers_;
  std::unique_ptr<GrammarState> inner_;
};

SpecialMarkers::SpecialMarkers(const OutputPlan& plan, const Tokenizer& tokenizer) {
  std::vector<std::string_view> markers;
  if (plan.calls) markers = plan.calls->markers();
  if (plan.reasoning != Reasoning::kNone) markers.insert(markers.end(), {kThinkOpen, kThinkClose});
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
