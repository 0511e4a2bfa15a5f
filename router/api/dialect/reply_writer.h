#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/cord.h"
#include "router/api/dialect/completion_request.h"
#include "router/api/http/exchange.h"
#include "router/request/inference.h"

namespace tandem {

using ServerEvents = std::vector<ServerEvent>;

// What a writer starts from. The request and the inference outlive the writer.
struct ReplyContext {
  const CompletionRequest& request;
  const Inference& inference;
  std::string id;  // Random digits, from which the reply's ids are made.
  std::string model;
};

// Writes one request's reply in a dialect, whole or as events. Choice i answers prompt i / n.
class ReplyWriter {
 public:
  virtual ~ReplyWriter() = default;

  // Comes before a choice's first piece.
  virtual void Begin(int choice, std::span<const TokenId> prompt) = 0;
  virtual void Add(int choice, v1::GenerateResponse piece) = 0;

  // For a reply that is not streamed: all of it, once every choice has finished.
  virtual absl::Cord TakeWhole() = 0;

  // For a stream: what has been added to a choice since the last call, which may be nothing. The
  // first call must wait for all of the prompt's log probabilities.
  virtual ServerEvents TakeEvents(int choice) = 0;
  // Shows the client that a silent stream is alive, even before the first piece. Empty if the
  // dialect has no event for that.
  virtual ServerEvents KeepAlive() = 0;
  // A stream's last events: once every choice has finished, or after a failure.
  virtual ServerEvents EndEvents() = 0;
  virtual ServerEvents FailureEvents(const absl::Status& error) = 0;

  // The memory of what it holds.
  virtual size_t bytes() const = 0;
};

}  // namespace tandem
