#pragma once

#include <google/protobuf/text_format.h>
#include <gtest/gtest.h>

#include <array>
#include <atomic>
#include <chrono>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/log/check.h"
#include "router/api/http/http_server.h"
#include "router/api/routes.h"
#include "router/request/inference.h"
#include "router/request/task_pool.h"

namespace tandem {

// Whether `condition` comes to hold. The minute only keeps a failure from hanging.
inline bool Eventually(const std::function<bool()>& condition) {
  for (int i = 0; i < 60'000; ++i) {
    if (condition()) return true;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return false;
}

// Records what it is asked. The test then plays the router's part.
class FakeInference final : public Inference {
 public:
  struct Call {
    // `text` is a GenerateResponse in text format.
    void Emit(const std::string& text) const {
      v1::GenerateResponse piece;
      CHECK(google::protobuf::TextFormat::ParseFromString(text, &piece));
      sink->OnResponse(std::move(piece));
    }
    void Finish(const std::string& text) const {
      Emit(text);
      sink->OnDone(absl::OkStatus());
    }

    v1::GenerateRequest request;
    std::shared_ptr<ResponseSink> sink;
    std::atomic<bool> cancelled = false;
  };

  void Offload(const Caller& /*caller*/, absl::AnyInvocable<void()> task) override {
    pool_.Post(std::move(task));
  }
  std::shared_ptr<ChoiceSource> Share(SharedRequest prompt, SharedRequest settings) override {
    ++prompts_shared;
    v1::GenerateRequest request = *prompt;
    request.MergeFrom(*settings);
    return std::make_shared<Source>(*this, std::move(request));
  }
  size_t ChoicesAtOnce() const override { return choices_at_once; }
  absl::StatusOr<v1::TokenizeResponse> Tokenize(const v1::TokenizeRequest& /*request*/,
                                                const Caller& /*caller*/) const override {
    return absl::UnimplementedError("HTTP has no use for it");
  }
  absl::StatusOr<v1::DetokenizeResponse> Detokenize(const v1::DetokenizeRequest& /*request*/,
                                                    const Caller& /*caller*/) const override {
    return absl::UnimplementedError("HTTP has no use for it");
  }
  v1::GetModelResponse GetModel() const override {
    v1::GetModelResponse model;
    model.set_name("org/tiny");
    model.set_context_length(64);
    model.set_ready_replicas(ready_replicas);
    return model;
  }
  std::string_view Piece(TokenId token) const override {
    static constexpr std::array kPieces = {"<s>", " caf", "\xC3", "\xA9", "!"};
    return token >= 0 && token < std::ssize(kPieces) ? kPieces[token] : "";
  }

  // Waits for the generation that is number `index` in order of arrival.
  Call& call(size_t index) {
    CHECK(Eventually([&] {
      const std::lock_guard lock(mutex_);
      return calls_.size() > index;
    }));
    const std::lock_guard lock(mutex_);
    return calls_[index];
  }

  std::atomic<int> ready_replicas = 1;
  std::atomic<size_t> choices_at_once = 256;
  std::atomic<int> prompts_shared = 0;

 private:
  // Every text is taken to be "café".
  class Source final : public ChoiceSource {
   public:
    Source(FakeInference& owner, v1::GenerateRequest request)
        : owner_(owner), request_(std::move(request)) {
      const auto& ids = request_.tokens().ids();
      if (!ids.empty()) tokens_.assign(ids.begin(), ids.end());
    }

    CancelFunction Generate(uint32_t choice, std::shared_ptr<ResponseSink> sink) override {
      const std::lock_guard lock(owner_.mutex_);
      Call& call = owner_.calls_.emplace_back(request_, std::move(sink));
      call.request.set_choice(choice);
      return [&call] { call.cancelled = true; };
    }
    std::span<const TokenId> tokens() const override { return tokens_; }

   private:
    FakeInference& owner_;
    v1::GenerateRequest request_;
    std::vector<TokenId> tokens_ = {0, 1, 2, 3};
  };

  std::mutex mutex_;
  std::deque<Call> calls_;
  TaskPool pool_{1};
};

class ServerFixture : public testing::Test {
 protected:
  void SetUp() override { Serve({}); }

  void Serve(const HttpLimits& limits) {
    server = HttpServer::Start("127.0.0.1", 0, api, limits).value();
  }
  int port() const { return server->port(); }

  FakeInference inference;
  Routes api{inference};
  std::unique_ptr<HttpServer> server;
};

}  // namespace tandem
