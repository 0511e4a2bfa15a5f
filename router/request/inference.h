#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <variant>

#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "proto/sampling/token.h"
#include "router/request/trainer_defaults.h"
#include "tandem/v1/inference.pb.h"

namespace tandem {

class RequestAccount;
namespace v1 {
class ModelVersion;
}

// The numeric class, the weights and the adapter that all choices and prompts of one request run
// with. Only the dispatcher touches it, under its lock. An update of the weights waits for it to
// go.
struct ClassPin {
  // These two are empty until the first of them is placed.
  std::string fingerprint;
  std::shared_ptr<const v1::ModelVersion> weights;
  std::shared_ptr<const v1::ModelVersion> adapter;  // Set once the first of them is prepared.
};

using UpdateRequest = std::variant<v1::LoadAdapterRequest, v1::UnloadAdapterRequest,
                                   v1::UpdateWeightsRequest, v1::PauseRequest, v1::ResumeRequest>;

// Who is behind a call.
struct Caller {
  absl::Status access;  // Nothing may be done for it unless this is OK.
  std::string request_id;
  std::string tenant;  // A digest of its API key; empty if the router has no keys.
  std::chrono::steady_clock::time_point deadline = std::chrono::steady_clock::time_point::max();
  // A draining router waits until no copy is left, so keep one until the reply has been sent.
  std::shared_ptr<const void> ticket;
  std::shared_ptr<ClassPin> class_pin;     // Null for a lone call.
  std::shared_ptr<RequestAccount> memory;  // The request's part of the budget. Null means no limit.
  // The call is a later part of a request that has begun, so a draining router still takes it.
  bool is_follow_up = false;
  bool is_admin = false;  // It has an administrator's key, or the router has no keys.
};

// Receives one completion, from any thread. Its methods must not block, and must not call back into
// the router. OnResponse and OnDone are called one at a time, and backlog at any time.
class ResponseSink {
 public:
  explicit ResponseSink(Caller caller = {}) : caller_(std::move(caller)) {}
  virtual ~ResponseSink() = default;

  const Caller& caller() const { return caller_; }

  // A piece as StreamGenerate sends it: at most one output token. The last has a finish reason.
  virtual void OnResponse(v1::GenerateResponse response) = 0;
  // Called exactly once, last, also after a cancellation.
  virtual void OnDone(absl::Status status) = 0;
  // Bytes that the client has not taken yet. A large backlog pauses generation.
  virtual size_t backlog() const = 0;

 private:
  const Caller caller_;
};

// Stops a generation if it still runs. It may be called from any thread but within no sink method.
using CancelFunction = std::function<void()>;

// One prompt with its settings, which is checked and tokenized once for all of its choices.
// Thread-safe. The choices that it has started go on without it.
class ChoiceSource {
 public:
  virtual ~ChoiceSource() = default;

  // `choice` takes the place of the request's own. Every error, one in the request too, goes to the
  // sink. The calling thread never calls the sink, but another may do so before this returns.
  virtual CancelFunction Generate(uint32_t choice, std::shared_ptr<ResponseSink> sink) = 0;
  // The prompt's tokens, once a choice has sent a response.
  virtual std::span<const TokenId> tokens() const = 0;
};

// What the router does, whatever the protocol. Thread-safe; no method blocks.
class Inference {
 public:
  using SharedRequest = std::shared_ptr<const v1::GenerateRequest>;
  using OnUpdated = absl::AnyInvocable<void(const absl::StatusOr<v1::UpdateResponse>&)>;

  virtual ~Inference() = default;

  // From a call's Authorization and X-Request-Id headers, either of which may be empty.
  virtual Caller Identify(std::string_view /*authorization*/,
                          std::string_view /*request_id*/) const {
    return {};
  }

  // Runs work whose cost the request chooses, such as parsing it, off the network's threads.
  virtual void Offload(const Caller& caller, absl::AnyInvocable<void()> task) = 0;

  // The request is `prompt`, with `settings` merged in unless they are null.
  virtual std::shared_ptr<ChoiceSource> Share(SharedRequest prompt, SharedRequest settings) = 0;
  // How many choices of one request should run at a time, so that others find room beside them.
  virtual size_t ChoicesAtOnce() const { return SIZE_MAX; }
  // These two are slow, and belong in a task of Offload.
  virtual absl::StatusOr<v1::TokenizeResponse> Tokenize(const v1::TokenizeRequest& request,
                                                        const Caller& caller) const = 0;
  virtual absl::StatusOr<v1::DetokenizeResponse> Detokenize(const v1::DetokenizeRequest& request,
                                                            const Caller& caller) const = 0;
  virtual v1::GetModelResponse GetModel() const = 0;
  virtual v1::GetStatusResponse GetStatus() const { return {}; }
  virtual TrainerDefaults trainer_defaults() const { return {}; }
  // FailedPrecondition means that nobody may.
  virtual absl::Status CheckMayUpdate(const Caller& /*caller*/) const {
    return absl::FailedPreconditionError("this server takes no updates");
  }
  // Changes what is served. `done` is called once, perhaps before this returns.
  virtual void Update(const Caller& caller, const UpdateRequest& /*request*/, OnUpdated done) {
    done(CheckMayUpdate(caller));
  }
  // In Prometheus's text format.
  virtual std::string Metrics() const { return ""; }
  // The bytes that a token stands for; empty for an unknown id.
  virtual std::string_view Piece(TokenId token) const = 0;
};

// Adds a streamed piece to the reply so far.
void AppendResponse(v1::GenerateResponse piece, v1::GenerateResponse& whole);

}  // namespace tandem
