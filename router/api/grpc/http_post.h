#pragma once

#include <memory>

#include "router/api/grpc/grpc_call.h"
#include "router/api/http/http_api.h"

namespace tandem {

// Answers a call of InferenceService.Post as `api` would on the HTTP port.
void AnswerPost(const std::shared_ptr<GrpcCall>& call, const v1::PostRequest& request, HttpApi& api,
                Inference& inference);

}  // namespace tandem
