#include "router/sampling/grammar/xgrammar_adapter.h"

#include <xgrammar/xgrammar.h>

#include <algorithm>
#include <bit>
#include <nlohmann/json.hpp>
#include <optional>
#include <random>
#include <stdexcept>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "proto/runtime/files.h"
#include "router/sampling/grammar/compiled_form.h"
#include "router/sampling/grammar/mask_cache.h"
#include "router/sampling/grammar/matcher_internals.h"
#include "router/sampling/grammar/regex_to_ebnf.h"
#include "router/sampling/grammar/schema_grammar.h"
#include "router/sampling/grammar/string_lengths.h"
#include "router/sampling/grammar/structural_tag.h"
#include "router/sampling/grammar/xgrammar_result.h"
#include "router/text/tokenizer/unicode.h"

// XGrammar's logging hooks. It warns when it ignores part of a grammar, which we make an error.
namespace xgrammar {
namespace {
thread_local std::string* first_warning = nullptr;
}  // namespace

[[noreturn]] void LogFatalImpl(const std::string& /*file*/, int /*line*/,
                               const std::string& message) {
  throw std::runtime_error(message);
}

void LogMessageImpl(const std::string& /*file*/, int /*line*/, int /*level*/,
                    const std::string& message) {
  if (first_warning != nullptr && first_warning->empty()) *first_warning = message;
}
}  // namespace xgrammar

namespace tandem {
namespace {

constexpr int kTrialTokens = 16;
// Limits on the parser's steps. Counting steps and not time makes a request fail at the same token
// on any machine. A mask may try every token, so its limit grows with the vocabulary.
constexpr int64_t kStepsToAccept = 1 << 20;
constexpr int64_t kMaskStepsPerToken = 256;
// A matcher's history counts in the account from this size on. A router's budget for each request
// covers what is below.
constexpr size_t kUncountedHistoryBytes = 1 << 20;

// The schemas in `spec` are added to `schemas`.
absl::StatusOr<xgrammar::Grammar> Parse(const GrammarSpec& spec, SchemaGrammar& schemas) {
  if (const auto at = FindInvalidUtf8(spec.text)) {
    return absl::InvalidArgumentError(absl::StrCat("invalid UTF-8 at byte ", *at));
  }
  if (const size_t at = spec.text.find('\0'); at != std::string::npos) {
    return absl::InvalidArgumentError(
        absl::StrCat("a NUL at byte ", at, " must be written as an escape"));
  }
  std::string ebnf = spec.text;
  if (spec.kind == GrammarSpec::Kind::kRegex) {
    ASSIGN_OR_RETURN(const std::string expression, RegexToEbnf(spec.text));
    ebnf = absl::StrCat("root ::= ", expression, "\n");
  } else if (spec.kind != GrammarSpec::Kind::kEbnf) {
    ASSIGN_OR_RETURN(Json json, ParseJson(spec.text, "the text"));
    if (spec.kind == GrammarSpec::Kind::kStructuralTag) {
      return StructuralTagGrammar(std::move(json), schemas);
    }
    ASSIGN_OR_RETURN(const std::string rule, schemas.Add(json, {}));
    ebnf = schemas.Ebnf(rule);
  }
  return xgrammar::Grammar::FromEBNF(ebnf);
}

absl::StatusOr<xgrammar::Grammar> ParseWithPreamble(const GrammarSpec& spec,
                                                    SchemaGrammar& schemas) {
  ASSIGN_OR_RETURN(xgrammar::Grammar grammar, Parse(spec, schemas));
  if (!spec.after || spec.after->empty()) return grammar;
  const Json tag = {
      {"type", "tag"}, {"begin", ""}, {"content", {{"type", "any_text"}}}, {"end", *spec.after}};
  ASSIGN_OR_RETURN(const xgrammar::Grammar preamble,
                   Unwrap(xgrammar::Grammar::FromStructuralTag(Json{{"format", tag}}.dump())));
  if (spec.kind != GrammarSpec::Kind::kJsonSchema)
    return xgrammar::Grammar::Concat({preamble, grammar});
  // Models are trained to leave a blank line after their reasoning, and JSON does not mind.
  const auto gap = xgrammar::Grammar::FromEBNF(R"(root ::= "" | "\n" | "\n\n")");
  return xgrammar::Grammar::Concat({preamble, gap, grammar});
}

// Generates a few tokens at random, so that a grammar which compiles but then hangs or crashes the
// matcher does so in the child process.
absl::Status TrialRun(GrammarState& state) {
  std::mt19937 random(0);
  for (int step = 0; step < kTrialTokens && !state.complete(); ++step) {
    const std::vector<uint32_t> mask = state.Mask();
    // Another output may well stay within the limit.
    if (!state.status().ok()) return step == 0 ? state.status() : absl::OkStatus();
    std::vector<TokenId> allowed;
    for (size_t word = 0; word < mask.size(); ++word) {
      if (mask[word] != 0) allowed.push_back(word * 32 + std::countr_zero(mask[word]));
    }
    if (allowed.empty() || !state.Accept(allowed[random() % allowed.size()])) {
      return absl::InvalidArgumentError("unsatisfiable: it leads to where no token is allowed");
    }
  }
  return absl::OkStatus();
}

}  // namespace

struct XGrammarAdapter::Vocabulary {
  xgrammar::TokenizerInfo info;
  std::vector<TokenId> end_tokens;
  std::vector<uint32_t> text_tokens;  // A mask of the tokens that may match grammar text.
  TokenLengths lengths;
  std::unique_ptr<MaskCache> masks;
  std::shared_ptr<MemoryAccount> account;
};

class XGrammarAdapter::State final : public GrammarState {
 public:
  // `bytes` is the memory of `grammar` and `schemas`.
  State(std::shared_ptr<const Vocabulary> vocabulary, const xgrammar::CompiledGrammar& grammar,
        std::shared_ptr<const OutputSchemas> schemas, size_t bytes, std::optional<int64_t> cache_id)
      : vocabulary_(std::move(vocabulary)),
        schemas_(std::move(schemas)),
        cache_id_(cache_id),
        matcher_(grammar),
        counter_(LengthCounter::For(grammar.GetGrammar())),
        grammar_charge_(std::make_shared<MemoryCharge>(vocabulary_->account, bytes)),
        history_charge_(vocabulary_->account, 0) {
    const StepLimit limit(MaskSteps());
    complete_ = NothingCanFollow();
    FailIfOverLimit(MaskSteps());
  }

  std::vector<uint32_t> Mask() override {
    std::vector<uint32_t> mask = TextMask();
    if (status_.ok() && matcher_.IsCompleted()) {
      for (const TokenId token : vocabulary_->end_tokens) mask[token / 32] |= 1U << (token % 32);
    }
    return mask;
  }

  bool Accept(TokenId token) override {
    if (!status_.ok()) return false;
    if (std::ranges::count(vocabulary_->end_tokens, token) > 0) {
      if (!matcher_.IsCompleted()) return false;
      complete_ = true;
      return true;
    }
    if (complete_ || !IsText(token)) return false;
    const StepLimit limit(kStepsToAccept);
    const bool accepted = AcceptText(token);
    FailIfOverLimit(kStepsToAccept);
    // Past the limit the matcher's verdict means nothing, and the output ends here anyway.
    if (!status_.ok()) return true;
    if (accepted) ChargeHistory();
    return accepted;
  }

  // Accepts and rolls back, since copying the matcher takes time in proportion to the output.
  bool Allows(std::span<const TokenId> tokens) override {
    if (!status_.ok()) return false;
    if (complete_ || tokens.empty() ||
        !std::ranges::all_of(tokens, [&](TokenId token) { return IsText(token); })) {
      return GrammarState::Allows(tokens);
    }
    std::string text;
    for (const TokenId token : tokens) text += vocabulary_->info.GetDecodedVocab()[token];
    const StepLimit limit(kStepsToAccept);
    try {
      if (counter_ && !LengthCounter(*counter_).Advance(matcher_, text)) return false;
      if (!matcher_.AcceptString(text)) return false;
      matcher_.Rollback(1);
    } catch (const std::exception&) {
      return false;
    }
    return !StepLimit::exceeded();
  }

  bool complete() const override { return complete_ && status_.ok(); }

  absl::Status status() const override { return status_; }

  std::shared_ptr<const OutputSchemas> strict_schemas() const override { return schemas_; }

  std::unique_ptr<GrammarState> Clone() const override {
    auto copy = std::make_unique<State>(*this);
    copy->matcher_ = matcher_.Fork();  // Copies of a GrammarMatcher share its state.
    return copy;
  }

 private:
  bool IsText(TokenId token) const {
    return token >= 0 && token < vocabulary_->info.GetVocabSize() &&
           (vocabulary_->text_tokens[token / 32] >> (token % 32) & 1) != 0;
  }

  int64_t MaskSteps() const {
    return std::max(kStepsToAccept, kMaskStepsPerToken * vocabulary_->info.GetVocabSize());
  }

  void FailIfOverLimit(int64_t steps) {
    if (!StepLimit::exceeded()) return;
    status_.Update(absl::InvalidArgumentError(
        absl::StrCat("the constraint is too ambiguous: matching one token takes more than ", steps,
                     " steps; rewrite it so that a text can be parsed in fewer ways")));
  }

  void ChargeHistory() {
    const size_t bytes = HistoryBytes(ParserOf(matcher_));
    if (bytes <= kUncountedHistoryBytes) return;
    history_charge_.Set(bytes - kUncountedHistoryBytes);
    if (!vocabulary_->account->overdrawn()) return;
    status_ = absl::ResourceExhaustedError(
        "the server is overloaded: constrained outputs hold all the memory that they may; try "
        "again later, or lower max_tokens");
  }

  bool AcceptText(TokenId token) {
    try {
      std::optional<LengthCounter> counter = counter_;
      if (counter && !counter->Advance(matcher_, vocabulary_->info.GetDecodedVocab()[token]))
        return false;
      if (!matcher_.AcceptToken(token)) return false;
      counter_ = std::move(counter);
      complete_ = NothingCanFollow();
    } catch (const std::exception&) {
      return false;
    }
    return true;
  }

  std::vector<uint32_t> MatcherMask() {
    std::vector<uint32_t> mask(vocabulary_->text_tokens.size());
    int64_t words = mask.size();
    DLTensor tensor{.data = mask.data(),
                    .device = {kDLCPU, 0},
                    .ndim = 1,
                    .dtype = xgrammar::GetBitmaskDLType(),
                    .shape = &words};
    matcher_.FillNextTokenBitmask(&tensor);
    return mask;
  }

  // Allows nothing if XGrammar fails.
  std::vector<uint32_t> TextMask() {
    std::vector<uint32_t> mask(vocabulary_->text_tokens.size());
    if (complete_ || !status_.ok()) return mask;
    const StepLimit limit(MaskSteps());
    try {
      mask = cache_id_
                 ? vocabulary_->masks->Get(*cache_id_, matcher_, [&] { return MatcherMask(); })
                 : MatcherMask();
      FailIfOverLimit(MaskSteps());
      // Narrowing has a limit of its own. With a shared one, a cache hit would leave it more steps.
      const StepLimit narrowing(MaskSteps());
      if (counter_) counter_->Narrow(matcher_, vocabulary_->lengths, mask);
      FailIfOverLimit(MaskSteps());
    } catch (const std::exception&) {
      std::ranges::fill(mask, 0);
    }
    if (!status_.ok()) std::ranges::fill(mask, 0);
    for (size_t i = 0; i < mask.size(); ++i) mask[i] &= vocabulary_->text_tokens[i];
    return mask;
  }

  bool NothingCanFollow() {
    if (!matcher_.IsCompleted()) return false;
    // Trying bytes is much quicker than a mask, and nearly always settles it.
    for (int byte = 0; byte < 256; ++byte) {
      if (matcher_.AcceptString(std::string(1, static_cast<char>(byte)))) {
        matcher_.Rollback(1);
        return false;
      }
    }
    return std::ranges::all_of(TextMask(), [](uint32_t word) { return word == 0; });
  }

  std::shared_ptr<const Vocabulary> vocabulary_;
  std::shared_ptr<const OutputSchemas> schemas_;
  std::optional<int64_t> cache_id_;  // The grammar's id in the mask cache, if its masks are cached.
  xgrammar::GrammarMatcher matcher_;
  std::optional<LengthCounter> counter_;
  std::shared_ptr<const MemoryCharge> grammar_charge_;  // All clones share the compiled grammar.
  MemoryCharge history_charge_;
  bool complete_ = false;
  absl::Status status_;
};

XGrammarAdapter::XGrammarAdapter(GrammarVocabulary vocabulary, size_t mask_bytes,
                                 std::shared_ptr<MemoryAccount> account) {
  std::vector<std::string>& pieces = vocabulary.pieces;
  const int vocab_size = pieces.size();
  std::vector<uint32_t> text_tokens((vocab_size + 31) / 32);
  for (TokenId token = 0; token < vocab_size; ++token) {
    // XGrammar too takes an empty piece for a special token.
    if (!pieces[token].empty()) text_tokens[token / 32] |= 1U << (token % 32);
  }
  // State deals with the end tokens itself, so XGrammar is told of none.
  const xgrammar::TokenizerInfo info(pieces, xgrammar::VocabType::RAW, vocab_size,
                                     std::vector<int32_t>());
  vocabulary_ = std::make_shared<const Vocabulary>(
      info, std::move(vocabulary.end_tokens), std::move(text_tokens),
      TokenLengths(std::move(pieces)), std::make_unique<MaskCache>(mask_bytes), std::move(account));
}

XGrammarAdapter::~XGrammarAdapter() = default;

absl::StatusOr<std::string> XGrammarAdapter::Compile(const GrammarSpec& spec) const {
  std::string warning;
  xgrammar::first_warning = &warning;
  const absl::Cleanup stop_listening = [] { xgrammar::first_warning = nullptr; };
  try {
    SchemaGrammar schemas;
    ASSIGN_OR_RETURN(const xgrammar::Grammar grammar, ParseWithPreamble(spec, schemas));
    // What is too costly to load must show it in this process, and not in the router.
    RETURN_IF_ERROR(OutputSchemas::Load(schemas.strict_schemas()).status());
    xgrammar::GrammarCompiler compiler(vocabulary_->info, /*max_threads=*/1,
                                       /*cache_enabled=*/false);
    const xgrammar::CompiledGrammar compiled = compiler.CompileGrammar(grammar);
    if (!warning.empty()) return absl::InvalidArgumentError("not supported: " + warning);
    // The trial's masks are not cached, since this process ends with the compile.
    State state(vocabulary_, compiled, /*schemas=*/nullptr, /*bytes=*/0, /*cache_id=*/std::nullopt);
    RETURN_IF_ERROR(state.status());
    RETURN_IF_ERROR(TrialRun(state));
    return WriteCompiledForm(compiled, schemas.strict_schemas());
  } catch (const std::bad_alloc&) {
    throw;
  } catch (const std::exception& error) {
    return absl::InvalidArgumentError(absl::StripAsciiWhitespace(error.what()));
  }
}

absl::StatusOr<XGrammarAdapter::Loaded> XGrammarAdapter::Load(const std::string& compiled) const {
  try {
    ASSIGN_OR_RETURN(const CompiledForm form, ReadCompiledForm(compiled, vocabulary_->info));
    ASSIGN_OR_RETURN(OutputSchemas loaded, OutputSchemas::Load(form.strict_schemas));
    const size_t bytes = form.grammar_bytes + loaded.bytes();
    const auto schemas =
        loaded.empty() ? nullptr : std::make_shared<const OutputSchemas>(std::move(loaded));
    const std::optional<int64_t> cache_id = vocabulary_->masks->Register(form.grammar.GetGrammar());
    return Loaded{std::make_shared<State>(vocabulary_, form.grammar, schemas, bytes, cache_id),
                  bytes};
  } catch (const std::exception& error) {
    return absl::InternalError(error.what());
  }
}

}  // namespace tandem
