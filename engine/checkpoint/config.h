#pragma once

#include <filesystem>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/runtime/files.h"

namespace tandem {

// Typed access to a model's config.json. A null value counts as absent.
//
// A reader that meets a missing or wrong value returns a harmless one and records the first such
// error, so that a config reads as a plain list of fields followed by one check of status().
class Config {
 public:
  static absl::StatusOr<Config> Read(const std::filesystem::path& file);

  // Another file in this one's folder, empty if it is missing. It has a status of its own.
  absl::StatusOr<Config> ReadSibling(std::string_view name) const;

  // The same settings, as if they lay in `folder`, with a status of their own.
  Config MovedTo(const std::filesystem::path& folder) const;

  bool Has(std::string_view key) const;
  bool IsEmpty(std::string_view key) const;     // Absent, or an empty list or object.
  bool IsInfinite(std::string_view key) const;  // Plus infinity.
  bool IsNull(std::string_view key) const;      // Present, and null.
  bool IsString(std::string_view key) const;
  bool IsNumber(std::string_view key) const;
  bool IsTurnedOn(std::string_view key) const;  // True, or a list or object that is not empty.
  // The first of a setting's spellings that is present, or else the first.
  std::string_view Spelling(std::initializer_list<std::string_view> keys) const;

  // An integer of at least `min`.
  int Int(std::string_view key, std::optional<int> fallback = {}, int min = 1) const;
  int IntUpTo(std::string_view key, int most, std::optional<int> fallback = {}, int min = 1) const;
  // These two are finite.
  double Positive(std::string_view key, std::optional<double> fallback = {}) const;
  double Number(std::string_view key, std::optional<double> fallback = {}) const;  // Of any sign.
  bool Bool(std::string_view key, bool fallback) const;
  std::string String(std::string_view key, std::string_view fallback) const;
  // Lists are empty if absent.
  std::vector<std::string> Strings(std::string_view key) const;
  std::vector<int> Ints(std::string_view key, int min = 0) const;
  std::vector<double> Positives(std::string_view key) const;  // They are finite.
  // Whether each layer's item is `yes` and not `no`, in a list of strings or a string of letters.
  std::vector<bool> Choices(std::string_view key, int layers, std::string_view yes,
                            std::string_view no) const;
  // Those of this object, in the order of the file.
  std::vector<std::string> Keys() const;
  // A nested object, empty if absent. It shares this config's status.
  Config Child(std::string_view key) const;
  // The language model's settings: text_config if there is one, or else this config.
  Config Text() const { return Has("text_config") ? Child("text_config") : *this; }

  // Records that `key` is at fault: `reason` continues "key is VALUE; ".
  void Refuse(std::string_view key, std::string_view reason) const;
  absl::Status status() const { return *status_; }

 private:
  Config(std::shared_ptr<const Json> json, std::filesystem::path folder, std::string prefix,
         std::shared_ptr<absl::Status> status);
  const Json* Find(std::string_view key) const;

  std::shared_ptr<const Json> json_;
  std::filesystem::path folder_;
  std::string prefix_;  // Precedes a key in errors.
  std::shared_ptr<absl::Status> status_;
};

}  // namespace tandem
