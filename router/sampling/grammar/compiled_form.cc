#include "router/sampling/grammar/compiled_form.h"

#include <compiled_grammar_impl.h>

#include <memory>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "router/sampling/grammar/xgrammar_result.h"

namespace tandem {
namespace {

using TokenMask = xgrammar::AdaptiveTokenMask;

class FormWriter {
 public:
  template <class T>
  void Put(const T& value) {
    Append(&value, 1);
  }
  // A string, or a vector of numbers.
  template <class List>
  void PutList(const List& list) {
    Put(list.size());
    Append(list.data(), list.size());
  }

  std::string Finish() && { return std::move(bytes_); }

 private:
  template <class T>
  void Append(const T* values, size_t count) {
    static_assert(std::is_trivially_copyable_v<T>);
    if (count > 0) bytes_.append(reinterpret_cast<const char*>(values), count * sizeof(T));
  }

  std::string bytes_;
};

class FormReader {
 public:
  explicit FormReader(std::string_view bytes) : rest_(bytes) {}

  template <class T>
  T Get() {
    T value;
    Take(&value, 1);
    return value;
  }
  template <class List>
  List GetList() {
    List list(Get<size_t>(), 0);
    Take(list.data(), list.size());
    return list;
  }

 private:
  template <class T>
  void Take(T* values, size_t count) {
    CHECK_LE(count * sizeof(T), rest_.size());
    rest_.copy(reinterpret_cast<char*>(values), count * sizeof(T));
    rest_.remove_prefix(count * sizeof(T));
  }

  std::string_view rest_;
};

void WriteMask(const TokenMask& mask, FormWriter& out) {
  out.Put(mask.store_type);
  out.PutList(mask.accepted_indices);
  out.PutList(mask.rejected_indices);
  out.PutList(mask.uncertain_indices);
  // A bitset shows its words only by being copied into another that was given a buffer.
  const int bits = mask.accepted_bitset.Size();
  std::vector<uint32_t> words(xgrammar::DynamicBitset::GetBufferSize(bits));
  if (bits > 0) xgrammar::DynamicBitset(bits, words.data()) |= mask.accepted_bitset;
  out.PutList(words);
}

TokenMask ReadMask(FormReader& in, int vocab_size) {
  TokenMask mask;
  mask.store_type = in.Get<TokenMask::StoreType>();
  mask.accepted_indices = in.GetList<std::vector<int32_t>>();
  mask.rejected_indices = in.GetList<std::vector<int32_t>>();
  mask.uncertain_indices = in.GetList<std::vector<int32_t>>();
  auto words = in.GetList<std::vector<uint32_t>>();
  if (!words.empty()) {
    mask.accepted_bitset = xgrammar::DynamicBitset(vocab_size);
    mask.accepted_bitset |= xgrammar::DynamicBitset(vocab_size, words.data());
  }
  return mask;
}

}  // namespace

std::string WriteCompiledForm(const xgrammar::CompiledGrammar& grammar,
                              const OutputSchemas::Documents& strict_schemas) {
  FormWriter out;
  // A rule's automaton is only its start and its ends in that of the whole grammar.
  xgrammar::Grammar rules(std::make_shared<xgrammar::Grammar::Impl>(*grammar->grammar.ImplPtr()));
  rules->per_rule_fsms.clear();
  rules->optimized = false;  // Or XGrammar would insist on them.
  out.PutList(rules.SerializeJSON());
  for (const auto& automaton : grammar->grammar->per_rule_fsms) {
    out.Put(automaton->GetFsm().GetStart());
    out.PutList(automaton->GetFsm().GetEnds());
    out.Put(automaton->GetEdgeNum());
    out.Put(automaton->GetNodeNum());
  }
  out.Put(grammar->adaptive_token_mask_cache.size());
  for (const auto& [state, mask] : grammar->adaptive_token_mask_cache) {
    out.Put(state);
    WriteMask(mask, out);
  }
  out.Put(strict_schemas.size());
  for (const auto& [tool, document] : strict_schemas) {
    out.PutList(tool);
    out.PutList(document);
  }
  return std::move(out).Finish();
}

absl::StatusOr<CompiledForm> ReadCompiledForm(std::string_view bytes,
                                              const xgrammar::TokenizerInfo& vocabulary) {
  FormReader in(bytes);
  CompiledForm form;
  const auto compiled = std::make_shared<xgrammar::CompiledGrammar::Impl>();
  compiled->tokenizer_info = vocabulary;
  xgrammar::Grammar& rules = compiled->grammar;
  ASSIGN_OR_RETURN(rules, Unwrap(xgrammar::Grammar::DeserializeJSON(in.GetList<std::string>())));
  // Measured before the rules have automata, for each of which XGrammar would count the whole one.
  form.grammar_bytes = MemorySize(*rules.ImplPtr());
  for (int rule = 0; rule < rules->NumRules(); ++rule) {
    const int start = in.Get<int>();
    const xgrammar::CompactFSMWithStartEnd automaton(rules->complete_fsm, start,
                                                     in.GetList<std::vector<int32_t>>());
    const int edges = in.Get<int>();
    rules->per_rule_fsms.emplace_back(std::in_place, automaton, edges, in.Get<int>());
    form.grammar_bytes += sizeof(rules->per_rule_fsms.back());
  }
  rules->optimized = true;
  for (auto left = in.Get<size_t>(); left > 0; --left) {
    TokenMask& mask = compiled->adaptive_token_mask_cache[in.Get<xgrammar::ParserState>()];
    mask = ReadMask(in, vocabulary.GetVocabSize());
    form.grammar_bytes += sizeof(xgrammar::ParserState) + sizeof(mask) + MemorySize(mask);
  }
  for (auto left = in.Get<size_t>(); left > 0; --left) {
    std::string& document = form.strict_schemas[in.GetList<std::string>()];
    document = in.GetList<std::string>();
  }
  form.grammar = xgrammar::CompiledGrammar(compiled);
  return form;
}

}  // namespace tandem
