#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

namespace tandem {

// A JSON value that knows its place, for errors. A missing value is null.
class TokenizerField {
 public:
  TokenizerField(const nlohmann::json* value, std::string path)
      : value_(value), path_(std::move(path)) {}

  TokenizerField operator[](const std::string& key) const {
    const bool found = present() && value_->contains(key);
    return {found ? &value_->at(key) : nullptr,
            absl::StrCat(path_, path_.ends_with(' ') ? "" : ".", key)};
  }

  bool present() const { return value_ != nullptr && !value_->is_null(); }
  bool is_object() const { return present() && value_->is_object(); }
  bool Equals(const nlohmann::json& other) const { return present() && *value_ == other; }

  absl::StatusOr<std::string> Text() const {
    if (!present() || !value_->is_string()) return Invalid("a string");
    return value_->get<std::string>();
  }

  absl::StatusOr<bool> Flag(bool missing) const {
    if (!present()) return missing;
    if (!value_->is_boolean()) return Invalid("true or false");
    return value_->get<bool>();
  }

  absl::StatusOr<int> NumberBelow(int limit) const {
    if (!present() || !value_->is_number_unsigned() || value_->get<uint64_t>() >= limit) {
      return Invalid(absl::StrCat("a whole number below ", limit));
    }
    return value_->get<int>();
  }

  // The elements of an array or the values of an object; none if missing.
  absl::StatusOr<std::vector<TokenizerField>> Items() const {
    std::vector<TokenizerField> items;
    if (!present()) return items;
    if (!value_->is_structured()) return Invalid("a list");
    for (const auto& item : value_->items()) {
      items.emplace_back(&item.value(), absl::StrCat(path_, "[", item.key(), "]"));
      items.back().key_ = item.key();
    }
    return items;
  }

  // The value's key in its object. Only the results of Items have one.
  const std::string& key() const { return key_; }

  absl::Status Invalid(std::string_view expected) const {
    return absl::InvalidArgumentError(absl::StrCat(Describe(), "; it must be ", expected));
  }

  absl::Status Unsupported(std::string_view supported) const {
    return absl::UnimplementedError(absl::StrCat(Describe(), "; Tandem supports ", supported));
  }

 private:
  std::string Describe() const {
    return absl::StrCat(path_, " is ",
                        present() ? value_->dump(-1, ' ', true).substr(0, 80) : "missing");
  }

  const nlohmann::json* value_;
  std::string path_;
  std::string key_;
};

}  // namespace tandem
