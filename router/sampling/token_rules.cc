#include "router/sampling/token_rules.h"

#include <algorithm>
#include <span>
#include <utility>

namespace tandem {
namespace {

class RuleState final : public GrammarState {
 public:
  RuleState(std::shared_ptr<const TokenRules> rules, std::unique_ptr<GrammarState> grammar)
      : rules_(std::move(rules)), grammar_(std::move(grammar)) {}

  std::vector<uint32_t> Mask() override {
    std::vector<uint32_t> mask = AllowedAnywhere();
    for (const TokenId token : BannedNext()) mask[token / 32] &= ~(1U << (token % 32));
    if (grammar_) {
      const std::vector<uint32_t> grammatical = grammar_->Mask();
      for (size_t word = 0; word < mask.size(); ++word) mask[word] &= grammatical[word];
    }
    return mask;
  }

  bool Accept(TokenId token) override {
    if (!RulesAllow(token) || (grammar_ && !grammar_->Accept(token))) return false;
    output_.push_back(token);
    return true;
  }

  bool Allows(std::span<const TokenId> tokens) override {
    if (tokens.size() != 1) return GrammarState::Allows(tokens);
    return RulesAllow(tokens[0]) && (!grammar_ || grammar_->Allows(tokens));
  }

  bool complete() const override { return grammar_ && grammar_->complete(); }

  absl::Status status() const override { return grammar_ ? grammar_->status() : absl::OkStatus(); }

  std::unique_ptr<GrammarState> Clone() const override {
    auto copy = std::make_unique<RuleState>(rules_, grammar_ ? grammar_->Clone() : nullptr);
    copy->output_ = output_;
    return copy;
  }

 private:
  std::vector<uint32_t> AllowedAnywhere() const {
    const bool allows_all = rules_->allowed.empty();
    std::vector<uint32_t> mask((rules_->vocab_size + 31) / 32, allows_all ? ~0U : 0U);
    for (const TokenId token : rules_->allowed) mask[token / 32] |= 1U << (token % 32);
    if (const int used = rules_->vocab_size % 32; used != 0) mask.back() &= (1U << used) - 1;
    return mask;
  }

  std::vector<TokenId> BannedNext() const {
    std::vector<TokenId> banned;
    for (const auto [token, until] : rules_->early_bans) {
      if (output_.size() < until) banned.push_back(token);
    }
    for (const std::vector<TokenId>& sequence : rules_->banned_sequences) {
      const std::span start = std::span(sequence).first(sequence.size() - 1);
      if (start.size() <= output_.size() &&
          std::ranges::equal(start, std::span(output_).last(start.size()))) {
        banned.push_back(sequence.back());
      }
    }
    return banned;
  }

  bool RulesAllow(TokenId token) const {
    const bool listed =
        rules_->allowed.empty() || std::ranges::binary_search(rules_->allowed, token);
    return listed && std::ranges::count(BannedNext(), token) == 0;
  }

  std::shared_ptr<const TokenRules> rules_;
  std::unique_ptr<GrammarState> grammar_;
  std::vector<TokenId> output_;
};

}  // namespace

size_t TokenRules::bytes() const {
  size_t bytes = allowed.capacity() * sizeof(TokenId) + early_bans.capacity() * sizeof(EarlyBan);
  for (const std::vector<TokenId>& sequence : banned_sequences) {
    bytes += sizeof(std::vector<TokenId>) + sequence.capacity() * sizeof(TokenId);
  }
  return bytes;
}

std::unique_ptr<GrammarState> ApplyTokenRules(std::shared_ptr<const TokenRules> rules,
                                              std::unique_ptr<GrammarState> grammar) {
  if (rules->empty()) return grammar;
  return std::make_unique<RuleState>(std::move(rules), std::move(grammar));
}

}  // namespace tandem
