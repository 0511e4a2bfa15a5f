#include "router/text/tokenizer/bpe.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "router/text/tokenizer/unicode.h"

namespace tandem {
namespace {

uint64_t Pack(uint32_t high, uint32_t low) { return uint64_t{high} << 32 | low; }

}  // namespace

absl::StatusOr<Bpe> Bpe::Create(BpeSpec spec, absl::flat_hash_set<TokenId> special) {
  Bpe bpe;
  const auto merges = std::exchange(spec.merges, {});
  bpe.spec_ = std::move(spec);
  bpe.special_ = std::move(special);
  bpe.merges_.reserve(merges.size());
  for (uint32_t rank = 0; rank < merges.size(); ++rank) {
    const auto& [left, right] = merges[rank];
    const auto left_id = bpe.Find(left);
    const auto right_id = bpe.Find(right);
    const auto merged = bpe.Find(left + right);
    if (!left_id || !right_id || !merged) {
      return absl::InvalidArgumentError(absl::StrCat("model.merges joins `", left, "` and `", right,
                                                     "`, but model.vocab lacks one or the result"));
    }
    if (!bpe.special_.contains(*merged)) bpe.merges_[Pack(*left_id, *right_id)] = {rank, *merged};
  }
  if (bpe.spec_.merge_by_id) bpe.AddMergesById();
  for (int byte = 0; byte < 256; ++byte) {
    const std::string text(1, byte);
    bpe.single_bytes_[byte] =
        bpe.Find(bpe.spec_.byte_level ? SpellBytes(text) : text).value_or(kNone);
    bpe.fallback_bytes_[byte] = bpe.spec_.byte_fallback && !bpe.spec_.byte_level
                                    ? bpe.Find(absl::StrFormat("<0x%02X>", byte)).value_or(kNone)
                                    : kNone;
  }
  if (const auto& unknown = bpe.spec_.unknown_token) {
    bpe.unknown_ = bpe.Find(*unknown).value_or(kNone);
    if (bpe.unknown_ == kNone && std::ranges::count(bpe.single_bytes_, kNone) > 0) {
      return absl::InvalidArgumentError(
          absl::StrCat("model.unk_token is `", *unknown, "`, which model.vocab lacks"));
    }
  }
  return bpe;
}

void Bpe::AddMergesById() {
  for (const auto& [spelling, id] : spec_.vocabulary) {
    const std::string_view token = spelling;
    for (size_t cut = 1; cut < token.size(); ++cut) {
      if (IsContinuationByte(token[cut])) continue;
      const auto left = Find(token.substr(0, cut));
      const auto right = left ? Find(token.substr(cut)) : std::nullopt;
      if (right) merges_[Pack(*left, *right)] = {static_cast<uint32_t>(id), id};
    }
  }
}

std::optional<TokenId> Bpe::Find(std::string_view token) const {
  const auto found = spec_.vocabulary.find(token);
  if (found == spec_.vocabulary.end()) return std::nullopt;
  return found->second;
}

const Bpe::Merge* Bpe::FindMerge(TokenId left, TokenId right) const {
  const auto found = merges_.find(Pack(left, right));
  return found == merges_.end() ? nullptr : &found->second;
}

void Bpe::Encode(std::string_view word, Scratch& scratch, std::vector<TokenId>& ids) const {
  if (spec_.ignore_merges) {
    const auto whole = spec_.byte_level ? Find(SpellBytes(word)) : Find(word);
    if (whole && !special_.contains(*whole)) {
      ids.push_back(*whole);
      return;
    }
  }
  const size_t first = ids.size();
  AppendCharacters(word, ids);
  if (ids.size() - first > 1) ApplyMerges(first, scratch, ids);
}

void Bpe::AppendCharacters(std::string_view word, std::vector<TokenId>& ids) const {
  bool after_unknown = false;
  while (!word.empty()) {
    const std::string_view character = word.substr(0, spec_.byte_level ? 1 : FirstChar(word).size);
    word.remove_prefix(character.size());
    const TokenId id = character.size() == 1 ? single_bytes_[static_cast<uint8_t>(character[0])]
                                             : Find(character).value_or(kNone);
    const bool fused = std::exchange(after_unknown, false) && spec_.fuse_unknown;
    if (id != kNone) {
      ids.push_back(id);
    } else if (std::ranges::all_of(
                   character, [this](uint8_t byte) { return fallback_bytes_[byte] != kNone; })) {
      for (const uint8_t byte : character) ids.push_back(fallback_bytes_[byte]);
    } else if (unknown_ != kNone) {
      if (!fused) ids.push_back(unknown_);
      after_unknown = true;
    }
  }
}

void Bpe::ApplyMerges(size_t first, Scratch& scratch, std::vector<TokenId>& ids) const {
  auto& symbols = scratch.symbols_;
  auto& heap = scratch.heap_;
  const int32_t count = ids.size() - first;
  symbols.resize(count);
  for (int32_t i = 0; i < count; ++i) symbols[i] = {ids[first + i], i - 1, i + 1};

  const auto later = [](const auto& a, const auto& b) { return a.order > b.order; };
  const auto merge_at = [&](int32_t left) -> const Merge* {
    if (left < 0 || symbols[left].id == kNone || symbols[left].next == count) return nullptr;
    return FindMerge(symbols[left].id, symbols[symbols[left].next].id);
  };
  const auto offer = [&](int32_t left) {
    if (const Merge* merge = merge_at(left)) {
      heap.push_back({Pack(merge->rank, left), merge->merged});
      std::push_heap(heap.begin(), heap.end(), later);
    }
  };
  for (int32_t i = 0; i < count; ++i) offer(i);
  while (!heap.empty()) {
    std::pop_heap(heap.begin(), heap.end(), later);
    const Scratch::Candidate best = heap.back();
    heap.pop_back();
    const auto left = static_cast<int32_t>(best.order);
    const Merge* merge = merge_at(left);
    if (merge == nullptr || merge->merged != best.merged) continue;  // A neighbour merged first.
    Scratch::Symbol& right = symbols[symbols[left].next];
    right.id = kNone;
    symbols[left].id = best.merged;
    symbols[left].next = right.next;
    if (right.next < count) symbols[right.next].previous = left;
    offer(symbols[left].previous);
    offer(left);
  }
  ids.resize(first);
  for (int32_t i = 0; i < count; i = symbols[i].next) ids.push_back(symbols[i].id);
}

}  // namespace tandem
