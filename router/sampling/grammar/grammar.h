#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "proto/sampling/token.h"

namespace tandem {

class OutputSchemas;

struct GrammarSpec {
  static constexpr size_t kMaxBytes = 256 << 10;
  static constexpr size_t kMaxTagBytes = 4 << 20;  // A structural tag may hold hundreds of tools.

  enum class Kind {
    kJsonSchema,
    kRegex,
    kEbnf,
    kStructuralTag,  // XGrammar's JSON description of free text, tags and schemas in sequence.
  };

  Kind kind = Kind::kJsonSchema;
  std::string text;
  // If set, the output begins as free text, and the grammar holds only after this string.
  std::optional<std::string> after;

  auto operator<=>(const GrammarSpec&) const = default;
};

// How far one output has come through a compiled grammar. One thread at a time.
class GrammarState {
 public:
  virtual ~GrammarState() = default;

  // Bit t of these (vocab_size + 31) / 32 words allows token t next. The model's end tokens are
  // allowed exactly where the output so far is a whole match. This may take milliseconds.
  virtual std::vector<uint32_t> Mask() = 0;
  // Returns false, and changes nothing, if the token is not allowed.
  [[nodiscard]] virtual bool Accept(TokenId token) = 0;
  // Whether all of `tokens` could be accepted in turn. Changes nothing.
  virtual bool Allows(std::span<const TokenId> tokens) {
    const std::unique_ptr<GrammarState> copy = Clone();
    return std::ranges::all_of(tokens, [&](TokenId token) { return copy->Accept(token); });
  }
  // Whether the output is a whole match that nothing but an end token could follow. Quick.
  virtual bool complete() const = 0;
  // Why no token is allowed any more, if Mask or Accept has exceeded a limit. It is InvalidArgument
  // for the limit on the parser's steps, which depends on the output alone, and ResourceExhausted
  // for memory. Quick.
  virtual absl::Status status() const { return absl::OkStatus(); }
  // The schemas that the output must be checked against when it ends, since a match may yet break
  // them. Null if there are none. Ask the compiler's state: one that wraps it does not pass this
  // on.
  virtual std::shared_ptr<const OutputSchemas> strict_schemas() const { return nullptr; }
  virtual std::unique_ptr<GrammarState> Clone() const = 0;
};

}  // namespace tandem
