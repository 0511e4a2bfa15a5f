#include "proto/model_files/gguf/model.h"

#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>

#include "absl/status/status_macros.h"
#include "proto/model_files/gguf/config.h"
#include "proto/model_files/gguf/file_names.h"
#include "proto/model_files/gguf/tokenizer.h"
#include "proto/model_files/hub_cache.h"

namespace tandem {
namespace {

// Catches a part that was renamed, which would otherwise be reported as missing tensors.
absl::Status CheckPartNumber(const GgufModel& model, const GgufHeader& header, size_t part) {
  const Json count = header.Value("split.count");
  const bool is_whole = count.is_null() || count == 0 || count == 1;
  if (is_whole ? model.parts.size() == 1
               : count == model.parts.size() && header.Value("split.no") == part) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(
      absl::StrCat(model.parts[part].string(),
                   ": its name does not fit its split.no and split.count; the parts of a model "
                   "must keep their names, such as NAME-00001-of-00003.gguf"));
}

}  // namespace

absl::StatusOr<GgufModel> GgufModel::Open(const std::filesystem::path& file) {
  GgufModel model = {.parts = GgufParts(file)};
  for (size_t part = 0; part < model.parts.size(); ++part) {
    absl::StatusOr<GgufHeader> header = GgufHeader::Read(model.parts[part]);
    // Callers take NotFound to mean that an optional file is absent.
    if (absl::IsNotFound(header.status())) {
      return absl::FailedPreconditionError(absl::StrCat(
          header.status().message(), "; all parts of a split model must be in one folder"));
    }
    RETURN_IF_ERROR(header.status());
    RETURN_IF_ERROR(CheckPartNumber(model, *header, part));
    for (const GgufTensor& tensor : header->tensors()) {
      if (!model.tensors.insert({tensor.name, {tensor, part}}).second) {
        return model.Refuse("it has the tensor ", tensor.name, " twice");
      }
    }
    if (part == 0) model.metadata = *std::move(header);
  }
  return model;
}

absl::Status GgufModel::RefuseKey(std::string_view key, std::string_view reason) const {
  const Json value = metadata.Value(key);
  std::string shown = value.dump(-1, ' ', true, Json::error_handler_t::replace).substr(0, 200);
  if (value.is_null()) shown = "missing";
  if (value.is_number_float() && !std::isfinite(value.get<double>())) shown = "not finite";
  return Refuse(key, " is ", shown, "; ", reason);
}

absl::StatusOr<std::string> ReadFileInGguf(const std::filesystem::path& gguf,
                                           std::string_view name) {
  if (name != kConfigFile && name != kTokenizerFile && name != "tokenizer_config.json") {
    return absl::NotFoundError(absl::StrCat(gguf.string(), " has no ", name));
  }
  ASSIGN_OR_RETURN(const GgufModel model, GgufModel::Open(gguf));
  ASSIGN_OR_RETURN(const Json content, name == kConfigFile      ? ConfigOfGguf(model)
                                       : name == kTokenizerFile ? TokenizerOfGguf(model)
                                                                : TokenizerConfigOfGguf(model));
  try {
    return content.dump();
  } catch (const Json::type_error&) {
    return model.Refuse("its tokenizer, template or settings hold text that is not UTF-8");
  }
}

}  // namespace tandem
