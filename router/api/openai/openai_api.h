#pragma once

#include <memory>
#include <string_view>

#include "router/api/http/http_api.h"
#include "router/request/inference.h"

namespace tandem {

// OpenAI's paths under /v1, and /health and /metrics beside them.
class OpenAiApi final : public HttpApi {
 public:
  // `inference` must outlive it.
  explicit OpenAiApi(Inference& inference) : inference_(inference) {}

  Caller Identify(std::string_view authorization, std::string_view request_id) const override;
  std::shared_ptr<PendingReply> Handle(HttpRequest request, Exchange& exchange) override;
  HttpReply Refusal(int status, std::string_view message) const override;

 private:
  Inference& inference_;
};

}  // namespace tandem
