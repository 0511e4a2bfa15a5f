#include "deploy/cli/records/sender.h"

#include <algorithm>
#include <deque>
#include <numeric>
#include <optional>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "deploy/cli/records/json_lines.h"
#include "proto/fingerprint.h"

namespace tandem {
namespace {

constexpr int kRequestsPerReplica = 256;
constexpr absl::Duration kTick = absl::Milliseconds(50);
constexpr absl::Duration kPauseAfterFailure = absl::Milliseconds(200);
constexpr absl::Duration kLongestOutage = absl::Minutes(1);

class Sender {
 public:
  Sender(ServerLink& link, const RequestList& requests, int concurrency)
      : link_(link), requests_(requests), most_(concurrency), unsent_(requests.count) {
    std::iota(unsent_.begin(), unsent_.end(), 0);
  }

  absl::Status Run() {
    while (status_.ok() && (!unsent_.empty() || in_flight() > 0)) {
      if (in_flight() == 0 && failing_since_) Recover();
      while (status_.ok() && !unsent_.empty() && in_flight() < window_ &&
             absl::Now() >= paused_until_) {
        SendNext();
      }
      link_.client().Poll(kTick);
      status_.Update(link_.Check());
      if (requests_.on_tick) requests_.on_tick();
    }
    link_.client().CancelAll();
    while (in_flight() > 0) link_.client().Poll(kTick);
    return status_;
  }

 private:
  int in_flight() const { return link_.client().open_streams(); }

  void SendNext() {
    const size_t index = unsent_.front();
    unsent_.pop_front();
    const OpenAiRequest request = requests_.make(index);
    v1::PostRequest message;
    message.set_path(request.path);
    message.set_body_json(OneLine(request.body));
    link_.client().Post(message, request.id,
                        [this, index, expects_its_class = request.expects_its_class](
                            const absl::StatusOr<v1::PostResponse>& response) {
                          if (status_.ok()) status_ = OnEnd(index, expects_its_class, response);
                        });
  }

  absl::Status OnEnd(size_t index, bool expects_its_class,
                     const absl::StatusOr<v1::PostResponse>& response) {
    if (!response.ok()) return OnCallFailed(index, response.status());
    ASSIGN_OR_RETURN(Json body, ParseJson(response->body_json(), "the server's reply"));
    const int code = response->status_code();
    const Json& error = MemberOf(body, "error");
    const bool lost_its_class = expects_its_class && MemberOf(error, "param") == "fingerprint";
    if (code == 429 || code == 503 || lost_its_class) {
      return SendLater(index, absl::UnavailableError(error.value("message", "")));
    }
    return Deliver(index, code, std::move(body));
  }

  absl::Status OnCallFailed(size_t index, const absl::Status& failure) {
    if (IsLostConnection(failure) || absl::IsResourceExhausted(failure)) {
      return SendLater(index, failure);
    }
    if (!absl::IsInvalidArgument(failure)) return failure;
    // The message itself was too large for the router's memory.
    const Json error = {{"message", failure.message()}, {"type", "invalid_request_error"}};
    return Deliver(index, 400, {{"error", error}});
  }

  absl::Status Deliver(size_t index, int status_code, Json body) {
    failing_since_.reset();
    window_ = std::min(window_ + 1, most_);
    return requests_.on_reply(index, status_code, std::move(body));
  }

  // It goes to the back, so that one request that always fails holds up no other.
  absl::Status SendLater(size_t index, absl::Status why) {
    unsent_.push_back(index);
    window_ = std::max(1, in_flight());
    paused_until_ = absl::Now() + kPauseAfterFailure;
    if (!failing_since_) failing_since_ = absl::Now();
    last_failure_ = std::move(why);
    return absl::OkStatus();
  }

  // Nothing is in flight, and the last request failed.
  void Recover() {
    if (absl::Now() < paused_until_) return;
    if (absl::Now() - *failing_since_ > kLongestOutage) {
      status_ = absl::UnavailableError(
          absl::StrCat("no request has been answered for a minute: ", last_failure_.message()));
      return;
    }
    // If no router answers, the next request fails on the old connection and says why.
    link_.Reconnect().IgnoreError();
  }

  ServerLink& link_;
  const RequestList& requests_;
  const int most_;
  int window_ = most_;  // Shrinks to what the server has taken, and grows with each answer.
  std::deque<size_t> unsent_;
  absl::Time paused_until_ = absl::InfinitePast();
  std::optional<absl::Time> failing_since_;
  absl::Status last_failure_;
  absl::Status status_;
};

}  // namespace

absl::StatusOr<std::vector<std::string>> AwaitFingerprints(ServerLink& link) {
  for (const absl::Time deadline = absl::Now() + kLongestOutage; absl::Now() < deadline;) {
    ASSIGN_OR_RETURN(const v1::GetModelResponse model, link.client().GetModel());
    if (!model.fingerprints().empty()) {
      std::vector served(model.fingerprints().begin(), model.fingerprints().end());
      for (const v1::Adapter& adapter : model.adapters()) {
        for (const std::string& numeric_class : model.fingerprints()) {
          served.push_back(FingerprintWithAdapter(numeric_class, adapter.hash()));
        }
      }
      return served;
    }
    link.interrupts().Wait({}, kPauseAfterFailure);
    RETURN_IF_ERROR(link.Check());
  }
  return absl::UnavailableError("the server has had no ready replica for a minute");
}

absl::Status SendAll(ServerLink& link, const RequestList& requests, int concurrency) {
  if (link.private_server() != nullptr) link.private_server()->RestartWorkers();
  if (concurrency == 0) {
    ASSIGN_OR_RETURN(const v1::GetModelResponse model, link.client().GetModel());
    concurrency = kRequestsPerReplica * std::max<int>(1, model.ready_replicas());
  }
  return Sender(link, requests, concurrency).Run();
}

}  // namespace tandem
