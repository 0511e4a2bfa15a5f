#include "worker/capture.h"

#include <algorithm>
#include <fstream>
#include <set>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace tandem {

DraftCapture RoundRecorder::capture() {
  return DraftCapture(std::bind_front(&RoundRecorder::Record, this));
}

// Of the context it keeps the last position. What comes once for each layer or place is stacked.
void RoundRecorder::Record(std::string_view name, Tensor tensor) {
  const bool context = name.starts_with("main_");
  const absl::StatusOr<std::vector<float>> values =
      backend_.Download(context ? tensor.Rows(tensor.rows - 1, 1) : tensor);
  status_.Update(values.status());
  if (!values.ok()) return;
  Array& array = arrays_[std::string(name)];
  if (context) array.values.clear();
  array.values.insert(array.values.end(), values->begin(), values->end());
  const int64_t rows = array.values.size() / tensor.columns;
  if (context || name == "confidence") {
    array.shape = {std::ssize(array.values)};
  } else if (name == "block_outs") {
    array.shape = {rows / tensor.rows, tensor.rows, tensor.columns};
  } else {
    array.shape = {rows, tensor.columns};
  }
}

absl::Status RoundRecorder::Run(Engine& engine) {
  const std::vector<TokenId>& tokens = options_.tokens;
  std::set<int> anchors(options_.anchors.begin(), options_.anchors.end());
  if (anchors.empty()) anchors.insert(static_cast<int>(tokens.size()) - 1);
  if (*anchors.begin() < 1 || *anchors.rbegin() >= tokens.size()) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "--capture-anchors must lie after the first of the %d --capture-tokens", tokens.size()));
  }
  std::error_code ignored;
  std::filesystem::create_directories(options_.folder, ignored);
  ASSIGN_OR_RETURN(const std::unique_ptr<SequenceState> state, engine.NewState());
  const SamplingSettings greedy = {.temperature = 0};
  for (const int anchor : anchors) {
    arrays_.clear();
    while (state->length() < anchor) {
      const auto first = tokens.begin() + state->length();
      const int rows = std::min(anchor - state->length(), engine.info().max_rows);
      RETURN_IF_ERROR(
          engine.Forward({.groups = {{RowState::kShared, {state.get()}, {first, first + rows}}}})
              .status());
    }
    const DraftRequest request = {state.get(), tokens[anchor], {.settings = &greedy}};
    ASSIGN_OR_RETURN(std::vector<DraftBlock> blocks, engine.Draft({&request, 1}));
    RETURN_IF_ERROR(status_);
    std::vector<TokenId>& ids = blocks[0].tokens;
    ids.insert(ids.begin(), tokens[anchor]);
    RETURN_IF_ERROR(Save(options_.folder / absl::StrCat(anchor, ".safetensors"), ids));
  }
  return absl::OkStatus();
}

absl::Status RoundRecorder::Save(const std::filesystem::path& file,
                                 const std::vector<TokenId>& ids) const {
  std::vector<std::string> entries;
  std::string data;
  const auto add = [&](std::string_view name, std::string_view type,
                       const std::vector<int64_t>& shape, const auto& values) {
    const size_t begin = data.size();
    data.append(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(values[0]));
    entries.push_back(absl::StrFormat(R"("%s":{"dtype":"%s","shape":[%s],"data_offsets":[%d,%d]})",
                                      name, type, absl::StrJoin(shape, ","), begin, data.size()));
  };
  for (const auto& [name, array] : arrays_) add(name, "F32", array.shape, array.values);
  add("ids", "I32", {std::ssize(ids)}, ids);
  std::string header = absl::StrCat("{", absl::StrJoin(entries, ","), "}");
  header.resize((header.size() + 7) / 8 * 8, ' ');
  const uint64_t length = header.size();
  std::ofstream out(file, std::ios::binary);
  out.write(reinterpret_cast<const char*>(&length), sizeof(length)) << header << data << std::flush;
  return out ? absl::OkStatus() : absl::ErrnoToStatus(errno, "cannot write " + file.string());
}

}  // namespace tandem
