#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "proto/runtime/files.h"

namespace tandem {
namespace {

constexpr size_t kMaxProblemBytes = 200;

// Builds a value from the parser's events in linear time; the library's own builder looks each key
// up among all before it. Of keys that repeat, the last gives the value.
class ValueBuilder final : public nlohmann::json_sax<Json> {
 public:
  ValueBuilder(Json& root, size_t max_depth) : root_(root), max_depth_(max_depth) {}

  bool null() override { return Add(nullptr); }
  bool boolean(bool value) override { return Add(value); }
  bool number_integer(int64_t value) override { return Add(value); }
  bool number_unsigned(uint64_t value) override { return Add(value); }
  bool number_float(double value, const std::string& /*text*/) override { return Add(value); }
  bool string(std::string& value) override { return Add(std::move(value)); }
  bool binary(binary_t& /*value*/) override { return false; }
  bool start_array(size_t /*size*/) override { return Open(); }
  bool start_object(size_t /*size*/) override { return Open(); }

  bool key(std::string& name) override {
    Level& level = open_.back();
    const auto [entry, is_new] = level.index_of_key.try_emplace(name, level.keys.size());
    if (is_new) level.keys.push_back(std::move(name));
    level.next_index = entry->second;
    return true;
  }

  bool end_array() override { return Close(std::move(open_.back().values)); }

  bool end_object() override {
    Level& level = open_.back();
    Json::object_t members;
    members.reserve(level.keys.size());
    for (size_t i = 0; i < level.keys.size(); ++i) {
      members.emplace_back(std::move(level.keys[i]), std::move(level.values[i]));
    }
    return Close(std::move(members));
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& error) override {
    const std::string_view what = error.what();  // "[json.exception.NAME] what went wrong"
    problem_ =
        absl::StrCat("is not valid JSON:", what.substr(what.find(']') + 1, kMaxProblemBytes));
    return false;
  }

  const std::string& problem() const { return problem_; }

 private:
  // An array or object that is not closed yet.
  struct Level {
    Json::array_t values;
    std::vector<std::string> keys;
    absl::flat_hash_map<std::string, size_t> index_of_key;
    // Where in `values` the next value goes. An index past their end appends it.
    size_t next_index = SIZE_MAX;
  };

  bool Open() {
    open_.emplace_back();
    if (open_.size() <= max_depth_) return true;
    problem_ = absl::StrCat("nests deeper than ", max_depth_, " levels");
    return false;
  }

  bool Close(Json value) {
    open_.pop_back();
    return Add(std::move(value));
  }

  bool Add(Json value) {
    if (open_.empty()) {
      root_ = std::move(value);
    } else if (Level& level = open_.back(); level.next_index < level.values.size()) {
      level.values[level.next_index] = std::move(value);
    } else {
      level.values.push_back(std::move(value));
    }
    return true;
  }

  Json& root_;
  const size_t max_depth_;
  std::vector<Level> open_;
  std::string problem_;
};

}  // namespace

absl::StatusOr<Json> ParseJson(std::string_view text, std::string_view what, size_t max_depth) {
  Json value;
  ValueBuilder builder(value, max_depth);
  if (Json::sax_parse(text, &builder)) return value;
  return absl::InvalidArgumentError(absl::StrCat(what, " ", builder.problem()));
}

}  // namespace tandem
