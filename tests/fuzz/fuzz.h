#pragma once

#include <string_view>

#include "router/request/job.h"
#include "router/request/served_model.h"
#include "tests/temporary_folder.h"

namespace tandem {

// Each fuzzer defines this. It must neither crash nor hang, and CHECKs what else should hold.
void Fuzz(std::string_view input);

// The same folder in every call.
const TemporaryFolder& Scratch();

// Ids below 256 are bytes. Its template shows tools.
const ServedModel& ByteModel();

// Prepares the request's own `choice` for ByteModel, with a context that is not known.
absl::StatusOr<Job> PrepareJob(const v1::GenerateRequest& request);

}  // namespace tandem
