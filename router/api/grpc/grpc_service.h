#pragma once

#include <memory>

#include "router/api/http/http_api.h"
#include "router/api/origin_policy.h"
#include "router/request/inference.h"
#include "router/request/memory_budget.h"

namespace grpc {
class Service;
}

namespace tandem {

inline constexpr int kMaxGrpcRequestBytes = 32 << 20;

// The InferenceService of inference.proto, on gRPC's callback API: no call has a thread of its own.
// `budget` is the one that `inference` opens its callers' accounts in. `http_api` answers Post.
std::unique_ptr<grpc::Service> NewGrpcService(Inference& inference, HttpApi& http_api,
                                              std::shared_ptr<MemoryBudget> budget,
                                              OriginPolicy origins);

}  // namespace tandem
