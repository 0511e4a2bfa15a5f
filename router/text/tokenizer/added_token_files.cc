#include "router/text/tokenizer/added_token_files.h"

#include <map>

#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"

namespace tandem {
namespace {

using Field = TokenizerField;

constexpr size_t kMaxAddedTokenBytes = 4096;  // Matching may read so many at each byte of a text.

absl::Status CheckSize(const std::string& content, const Field& field) {
  if (content.size() <= kMaxAddedTokenBytes) return absl::OkStatus();
  return field.Invalid(absl::StrCat("at most ", kMaxAddedTokenBytes, " bytes long"));
}

// Gathers added tokens. As in `tokenizers`, the id written beside one is not read: it has its id in
// the vocabulary, or else the next free one.
class AddedTokenList {
 public:
  explicit AddedTokenList(TokenizerSpec& spec) : spec_(spec) {}

  // A later entry for the same text replaces an earlier one.
  absl::Status Define(const Field& entry) {
    ASSIGN_OR_RETURN(const std::string content, entry["content"].Text());
    if (content.empty()) return absl::OkStatus();
    RETURN_IF_ERROR(CheckSize(content, entry["content"]));
    AddedToken& token = Get(content);
    ASSIGN_OR_RETURN(token.special, entry["special"].Flag(false));
    ASSIGN_OR_RETURN(token.normalized, entry["normalized"].Flag(!token.special));
    ASSIGN_OR_RETURN(token.single_word, entry["single_word"].Flag(false));
    ASSIGN_OR_RETURN(token.lstrip, entry["lstrip"].Flag(false));
    ASSIGN_OR_RETURN(token.rstrip, entry["rstrip"].Flag(false));
    return absl::OkStatus();
  }

  // Makes special a token that the configuration names, as it does `eos_token`. One that the
  // tokenizer lacks is passed over, since the model has no embedding for it.
  absl::Status MarkSpecial(const Field& name) {
    if (!name.present()) return absl::OkStatus();
    ASSIGN_OR_RETURN(const std::string content, (name.is_object() ? name["content"] : name).Text());
    if (!index_.contains(content)) {
      if (content.empty() || !spec_.bpe.vocabulary.contains(content)) return absl::OkStatus();
      RETURN_IF_ERROR(CheckSize(content, name));
      if (name.is_object()) {
        RETURN_IF_ERROR(Define(name));
      }
    }
    Get(content).special = true;
    return absl::OkStatus();
  }

 private:
  AddedToken& Get(const std::string& content) {
    const auto [entry, is_new] = index_.try_emplace(content, spec_.added_tokens.size());
    if (is_new) {
      const auto known = spec_.bpe.vocabulary.find(content);
      spec_.added_tokens.push_back(
          {content, known == spec_.bpe.vocabulary.end() ? spec_.size++ : known->second});
    }
    return spec_.added_tokens[entry->second];
  }

  TokenizerSpec& spec_;
  absl::flat_hash_map<std::string, size_t> index_;  // Into spec_.added_tokens.
};

}  // namespace

absl::Status ReadAddedTokens(const Field& file, const Field& config, const Field& special_map,
                             TokenizerSpec& spec) {
  AddedTokenList list(spec);
  ASSIGN_OR_RETURN(const std::vector<Field> entries, file["added_tokens"].Items());
  for (const Field& entry : entries) RETURN_IF_ERROR(list.Define(entry));

  const Field overrides = config["added_tokens_decoder"];
  ASSIGN_OR_RETURN(const std::vector<Field> unordered, overrides.Items());
  std::map<int, const Field*> by_id;
  for (const Field& entry : unordered) {
    int id = 0;
    if (!absl::SimpleAtoi(entry.key(), &id)) return overrides.Invalid("keyed by token ids");
    by_id[id] = &entry;
  }
  for (const auto& [id, entry] : by_id) RETURN_IF_ERROR(list.Define(*entry));

  // special_tokens_map.json counts only in folders older than `added_tokens_decoder`.
  const auto named = [&](const std::string& key) {
    return !overrides.present() && special_map[key].present() ? special_map[key] : config[key];
  };
  for (const char* role : {"bos", "eos", "unk", "sep", "pad", "cls", "mask"}) {
    RETURN_IF_ERROR(list.MarkSpecial(named(absl::StrCat(role, "_token"))));
  }
  for (const char* key : {"additional_special_tokens", "extra_special_tokens"}) {
    ASSIGN_OR_RETURN(const std::vector<Field> names, named(key).Items());
    for (const Field& name : names) RETURN_IF_ERROR(list.MarkSpecial(name));
  }
  return absl::OkStatus();
}

}  // namespace tandem
