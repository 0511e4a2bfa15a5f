#pragma once

#include "absl/status/status.h"
#include "proto/model_files/model_location.h"

namespace tandem {

// Brings the cache up to date with `files` of a hub model. Each file is checked against its hash,
// and a download that broke off, in this run or an earlier one, continues where it stopped. A
// model that is not supported is refused before any of its weights are fetched.
absl::Status DownloadModel(const ModelReference& model, ModelFiles files);

// `tandem pull`: downloads, unless offline, and prints the model's folder.
absl::Status Pull(ModelReference model, ModelFiles files);

}  // namespace tandem
