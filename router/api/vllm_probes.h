#pragma once

// What trainers that were written for vLLM ask a server before they use it.

#include "router/api/http/exchange.h"
#include "router/request/trainer_defaults.h"
#include "tandem/v1/inference.pb.h"

namespace tandem {

// GET /version
HttpReply VersionReply(const v1::GetModelResponse& model, const TrainerDefaults& trainer);

// GET /server_info: the parts of vLLM's config that trainers read. A replica must be ready.
HttpReply ServerInfoReply(const v1::GetModelResponse& model, const TrainerDefaults& trainer);

}  // namespace tandem
