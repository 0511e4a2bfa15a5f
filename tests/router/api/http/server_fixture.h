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

#include "absl/log/check.h"
#include "router/api/http/http_server.h"
#include "router/generation/inference.h"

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

  CancelFunction Generate(v1::GenerateRequest request,
                          std::shared_ptr<ResponseSink> sink) override {
    const std::lock_guard lock(mutex_);
    Call& call = calls_.emplace_back(std::move(request), std::move(sink));
    return [&call] { call.cancelled = true; };
  }
  void Tokenize(v1::TokenizeRequest /*request*/, const Caller& /*caller*/,
                Callback<v1::TokenizeResponse> done) override {
    const std::lock_guard lock(mutex_);
    on_tokenized_ = std::move(done);
  }
  void Detokenize(v1::DetokenizeRequest /*request*/, const Caller& /*caller*/,
                  Callback<v1::DetokenizeResponse> /*done*/) override {
    ADD_FAILURE() << "nothing needs Detokenize";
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

  // Answers a call of Tokenize that has been made.
  void Tokenized(std::initializer_list<uint32_t> ids) {
    v1::TokenizeResponse response;
    response.mutable_ids()->Assign(ids.begin(), ids.end());
    const std::lock_guard lock(mutex_);
    on_tokenized_(std::move(response));
  }

  std::atomic<int> ready_replicas = 1;

 private:
  std::mutex mutex_;
  std::deque<Call> calls_;
  Callback<v1::TokenizeResponse> on_tokenized_;
};

class ServerFixture : public testing::Test {
 protected:
  void SetUp() override { Serve({}); }

  void Serve(HttpLimits limits) {
    server = HttpServer::Start("127.0.0.1", 0, inference, limits).value();
  }
  int port() const { return server->port(); }

  FakeInference inference;
  std::unique_ptr<HttpServer> server;
};

}  // namespace tandem
