#pragma once

#include <memory>
#include <string_view>

#include "router/api/http/http_api.h"
#include "router/request/inference.h"

namespace tandem {

// Every HTTP path: the dialects that generate, the tokenizer, the server's state and the page.
class Routes final : public HttpApi {
 public:
  // `inference` must outlive it.
  explicit Routes(Inference& inference) : inference_(inference) {}

  Caller Identify(std::string_view authorization, std::string_view request_id) const override;
  std::shared_ptr<PendingReply> Handle(HttpRequest request, Exchange& exchange) override;
  HttpReply Refusal(std::string_view path, int status, std::string_view message) const override;

 private:
  Inference& inference_;
};

}  // namespace tandem
