#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string_view>

#include "absl/status/statusor.h"
#include "proto/contract/token.h"
#include "tandem/v1/inference.pb.h"

namespace tandem {

// Receives one completion. Its methods are called one at a time, from any thread, with the router's
// lock held: they must not block, and must not call back into the router.
class ResponseSink {
 public:
  virtual ~ResponseSink() = default;

  // A piece as StreamGenerate sends it: at most one output token. The last has a finish reason.
  virtual void OnResponse(v1::GenerateResponse response) = 0;
  // Called exactly once, last, also after a cancellation.
  virtual void OnDone(absl::Status status) = 0;
  // Bytes that the client has not taken yet. A large backlog pauses generation.
  virtual size_t backlog() const = 0;
};

// Stops a generation if it still runs. It may be called from any thread but within no sink method.
using CancelFunction = std::function<void()>;

// What the router does, whatever the protocol. Thread-safe; no method blocks.
class Inference {
 public:
  template <class Response>
  using Callback = std::function<void(absl::StatusOr<Response>)>;

  virtual ~Inference() = default;

  // Every error, one in the request too, goes to the sink. The calling thread never calls the sink,
  // but another may do so before this returns.
  virtual CancelFunction Generate(v1::GenerateRequest request,
                                  std::shared_ptr<ResponseSink> sink) = 0;
  virtual void Tokenize(v1::TokenizeRequest request, Callback<v1::TokenizeResponse> done) = 0;
  virtual void Detokenize(v1::DetokenizeRequest request, Callback<v1::DetokenizeResponse> done) = 0;
  virtual v1::GetModelResponse GetModel() const = 0;
  // The bytes that a token stands for; empty for an unknown id.
  virtual std::string_view Piece(TokenId token) const = 0;
};

// Adds a streamed piece to the reply so far.
void AppendResponse(v1::GenerateResponse piece, v1::GenerateResponse& whole);

}  // namespace tandem
