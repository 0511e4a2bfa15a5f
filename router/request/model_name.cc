#include "router/request/model_name.h"

#include <string>

#include "absl/strings/str_cat.h"

namespace tandem {

const v1::Adapter* AdapterNamed(std::string_view name, const v1::GetModelResponse& model) {
  for (const v1::Adapter& adapter : model.adapters()) {
    if (adapter.name() == name) return &adapter;
  }
  return nullptr;
}

absl::Status CheckModelName(std::string_view name, const v1::GetModelResponse& model) {
  constexpr size_t kMaxShownBytes = 200;
  constexpr int kMaxShownAdapters = 4;
  if (name.empty() || name == model.name() || AdapterNamed(name, model)) return absl::OkStatus();
  std::string message = absl::StrCat("model is \"", name.substr(0, kMaxShownBytes),
                                     "\"; this server has \"", model.name(), "\"");
  if (model.adapters_size() > kMaxShownAdapters) {
    absl::StrAppend(&message, " and ", model.adapters_size(), " adapters (see /v1/models)");
  } else {
    for (const v1::Adapter& adapter : model.adapters()) {
      absl::StrAppend(&message, ", \"", adapter.name(), "\"");
    }
  }
  return absl::NotFoundError(message);
}

}  // namespace tandem
