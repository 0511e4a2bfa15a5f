#include "router/text/tokenizer/tokenizer_json.h"

#include <cmath>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "proto/model_files/python_json.h"
#include "proto/runtime/files.h"

namespace tandem {
namespace {

using nlohmann::json;

constexpr size_t kMaxDepth = 64;
constexpr uint64_t kMaxTokenId = (1 << 22) - 1;

class Reader final : public json::json_sax_t {
 public:
  Reader(json& root, BpeSpec* bpe) : root_(root), bpe_(bpe) {}

  const std::string& error() const { return error_; }

  bool null() override { return Put(nullptr); }
  bool boolean(bool value) override { return Put(value); }
  bool number_integer(int64_t value) override { return Put(value); }
  bool binary(json::binary_t&) override { return false; }

  bool number_float(double value, const std::string&) override {
    const bool whole = value >= 0 && value < 0x1p53 && value == std::floor(value);
    return whole ? number_unsigned(static_cast<uint64_t>(value)) : Put(value);
  }

  bool number_unsigned(uint64_t value) override {
    if (place_ != kVocabulary || value > kMaxTokenId) return Put(value);
    bpe_->vocabulary[key_] = value;
    return true;
  }

  bool string(std::string& value) override {
    if (place_ == kMergePair) {
      pair_.push_back(value);
      return true;
    }
    const size_t space = value.find(' ');
    if (place_ != kMerges || space == std::string::npos) return Put(value);
    if (!value.starts_with("#version")) {
      bpe_->merges.emplace_back(value.substr(0, space), value.substr(space + 1));
    }
    return true;
  }

  bool key(std::string& value) override {
    key_ = value;
    if (open_.size() == 1) in_model_ = bpe_ != nullptr && key_ == "model";
    return true;
  }

  bool start_object(size_t) override {
    if (!AtModelField("vocab")) return Open(json::object());
    place_ = kVocabulary;
    return true;
  }

  bool start_array(size_t) override {
    if (place_ != kMerges && !AtModelField("merges")) return Open(json::array());
    place_ = place_ == kMerges ? kMergePair : kMerges;
    return true;
  }

  bool end_object() override { return Close(); }

  bool end_array() override {
    if (place_ != kMergePair) return Close();
    if (pair_.size() != 2) return RefuseEntry();
    bpe_->merges.emplace_back(std::move(pair_[0]), std::move(pair_[1]));
    pair_.clear();
    place_ = kMerges;
    return true;
  }

  bool parse_error(size_t, const std::string&, const json::exception& error) override {
    error_ = absl::StrCat("not valid JSON: ", error.what());
    return false;
  }

 private:
  enum Place { kElsewhere, kVocabulary, kMerges, kMergePair };

  bool AtModelField(std::string_view name) const {
    return place_ == kElsewhere && in_model_ && open_.size() == 2 && key_ == name;
  }

  bool RefuseEntry() {
    error_ = place_ == kVocabulary
                 ? absl::StrCat("model.vocab must give `", key_, "` an id from 0 to ", kMaxTokenId)
                 : absl::StrCat("model.merges[", bpe_->merges.size(), "] must be two tokens");
    return false;
  }

  bool Put(json value) {
    if (place_ != kElsewhere) return RefuseEntry();
    last_ = open_.empty()               ? &root_
            : open_.back()->is_object() ? &(*open_.back())[key_]
                                        : &open_.back()->emplace_back();
    *last_ = std::move(value);
    return true;
  }

  bool Open(json container) {
    if (open_.size() == kMaxDepth) {
      error_ = absl::StrCat("nests deeper than ", kMaxDepth, " levels");
      return false;
    }
    if (!Put(std::move(container))) return false;
    open_.push_back(last_);
    return true;
  }

  bool Close() {
    if (std::exchange(place_, kElsewhere) == kElsewhere) open_.pop_back();
    return true;
  }

  json& root_;
  BpeSpec* bpe_;
  std::vector<json*> open_;  // The containers being filled, outermost first.
  json* last_ = nullptr;
  std::string key_;
  bool in_model_ = false;
  Place place_ = kElsewhere;
  std::vector<std::string> pair_;
  std::string error_;
};

}  // namespace

absl::Status ReadTokenizerJson(const std::filesystem::path& path, json& root, BpeSpec* bpe) {
  ASSIGN_OR_RETURN(std::string text, ReadTextFile(path));
  // Every file but the one with the vocabulary is written by Python, so it may hold NaN or
  // Infinity.
  if (bpe == nullptr) text = TagSpecialFloats(text);
  Reader reader(root, bpe);
  if (!json::sax_parse(text, &reader)) {
    return absl::InvalidArgumentError(absl::StrCat(path.string(), ": ", reader.error()));
  }
  if (!root.is_object()) {
    return absl::InvalidArgumentError(absl::StrCat(path.string(), " must hold a JSON object"));
  }
  return absl::OkStatus();
}

}  // namespace tandem
