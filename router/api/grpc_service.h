#pragma once

#include <memory>

#include "router/generation/inference.h"

namespace grpc {
class Service;
}

namespace tandem {

// The InferenceService of inference.proto, on gRPC's callback API: no call has a thread of its own.
std::unique_ptr<grpc::Service> NewGrpcService(Inference& inference);

}  // namespace tandem
