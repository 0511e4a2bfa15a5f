#include "worker/ranks/rendezvous.h"

#include <algorithm>
#include <chrono>
#include <deque>
#include <optional>
#include <tuple>
#include <utility>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"

namespace tandem {
namespace {

namespace asio = boost::asio;
using asio::ip::tcp;
using boost::system::error_code;

// The longest time between two calls of a KeepWaiting.
constexpr std::chrono::milliseconds kCheckPeriod(100);
// For a TCP connection to one address.
constexpr std::chrono::seconds kConnectWithin(5);
constexpr size_t kMaxHelloBytes = 1 << 12;
// A refusal quotes a term of the hello, which escaping can make four times as long.
constexpr size_t kMaxAnswerBytes = 8 * kMaxHelloBytes;
// Connections that have not sent a hello. One more pushes the oldest out.
constexpr size_t kMaxStrangers = 256;

tcp::endpoint ToEndpoint(const HostPort& numeric) {
  return {asio::ip::make_address(numeric.host), static_cast<asio::ip::port_type>(numeric.port)};
}

// The listening side. Its callbacks share its ownership, since they can run after Close.
class Admission : public std::enable_shared_from_this<Admission> {
 public:
  Admission(Peers& peers, tcp::acceptor acceptor, RankIdentity self)
      : peers_(peers), acceptor_(std::move(acceptor)), self_(std::move(self)) {}

  void AcceptNext() {
    acceptor_.async_accept(
        [this, keep_alive = shared_from_this()](const error_code& error, tcp::socket socket) {
          if (!acceptor_.is_open()) return;
          if (!error) AwaitHello(std::make_shared<RankConnection>(std::move(socket)));
          AcceptNext();
        });
  }

  std::optional<int> FirstMissingRank() {
    FreeAbandonedPlaces();
    for (int rank = self_.rank + 1; rank < peers_.size(); ++rank) {
      if (peers_.connections[rank] == nullptr) return rank;
    }
    return std::nullopt;
  }

  void Close() {
    error_code ignored;
    std::ignore = acceptor_.close(ignored);
    for (const auto& stranger : std::exchange(strangers_, {})) stranger->Close();
  }

 private:
  void AwaitHello(const std::shared_ptr<RankConnection>& stranger) {
    strangers_.push_back(stranger);
    if (strangers_.size() > kMaxStrangers) {
      strangers_.front()->Close();
      strangers_.pop_front();
    }
    auto after_handshake = [admission = shared_from_this(), stranger](const absl::Status& status) {
      if (!status.ok()) return admission->Answer(stranger, status);
      stranger->Receive(kMaxHelloBytes,
                        [admission, stranger](const absl::StatusOr<v1::RankMessage>& message) {
                          admission->Answer(stranger, message);
                        });
    };
    stranger->Handshake(self_.tls, asio::ssl::stream_base::server, std::move(after_handshake));
  }

  // A connection that does not become a peer closes when its last operation ends.
  void Answer(const std::shared_ptr<RankConnection>& stranger,
              const absl::StatusOr<v1::RankMessage>& first_message) {
    const bool was_dropped = std::erase(strangers_, stranger) == 0;
    if (was_dropped) return;
    if (absl::IsPermissionDenied(first_message.status())) {
      LOG_EVERY_N_SEC(WARNING, 1) << "refused a rank: " << first_message.status().message();
    }
    if (!first_message.ok()) return;
    FreeAbandonedPlaces();
    const absl::Status verdict = CheckHello(*first_message);
    if (verdict.ok()) {
      peers_.connections[first_message->hello().rank()] = stranger;
      return;
    }
    LOG(WARNING) << "refused a rank: " << verdict.message();
    v1::RankMessage refusal;
    refusal.set_failure(verdict.message());
    stranger->Send(refusal);
  }

  absl::Status CheckHello(const v1::RankMessage& message) const {
    if (!message.has_hello()) return absl::InvalidArgumentError("it did not say which rank it is");
    const int rank = message.hello().rank();
    Terms theirs;
    for (const v1::RankMessage::Term& term : message.hello().terms()) {
      theirs[term.name()] = term.value();
    }
    for (const auto& [name, value] : self_.terms) {
      if (theirs[name] == value) continue;
      return absl::InvalidArgumentError(absl::StrCat(name, " is ", absl::CEscape(theirs[name]),
                                                     " on rank ", rank, " but ", value, " on rank ",
                                                     self_.rank));
    }
    if (rank <= self_.rank || rank >= peers_.size() || peers_.connections[rank] != nullptr) {
      return absl::InvalidArgumentError(absl::StrCat("the place of rank ", rank, " is not free"));
    }
    return absl::OkStatus();
  }

  void FreeAbandonedPlaces() {
    for (int rank = self_.rank + 1; rank < peers_.size(); ++rank) {
      std::shared_ptr<RankConnection>& connection = peers_.connections[rank];
      if (connection != nullptr && connection->OtherSideHungUp()) connection = nullptr;
    }
  }

  Peers& peers_;
  tcp::acceptor acceptor_;
  const RankIdentity self_;
  std::deque<std::shared_ptr<RankConnection>> strangers_;  // Oldest first.
};

// Connects to the first address of the host that answers.
absl::StatusOr<tcp::socket> ConnectSocket(asio::io_context& loop, const HostPort& to) {
  ASSIGN_OR_RETURN(const std::vector<HostPort> addresses, to.Resolve());
  error_code error;
  for (const HostPort& address : addresses) {
    tcp::socket socket(loop);
    // Shared with the callback, which runs late if the attempt is given up.
    const auto result = std::make_shared<std::optional<error_code>>();
    const tcp::endpoint endpoint = ToEndpoint(address);
    socket.async_connect(endpoint, [result](const error_code& outcome) { *result = outcome; });
    const auto deadline = std::chrono::steady_clock::now() + kConnectWithin;
    while (!result->has_value() && loop.run_one_until(deadline) > 0) continue;
    error = result->value_or(asio::error::timed_out);
    if (error) continue;
    // If nothing listens on a port of this host, the kernel can connect the socket to itself.
    if (socket.local_endpoint(error) != endpoint) return socket;
    error = asio::error::connection_refused;
  }
  return absl::UnavailableError(
      absl::StrCat("cannot reach ", to.ToString(), ": ", error.message()));
}

v1::RankMessage HelloOf(const RankIdentity& self) {
  v1::RankMessage message;
  message.mutable_hello()->set_rank(self.rank);
  for (const auto& [name, value] : self.terms) {
    v1::RankMessage::Term& term = *message.mutable_hello()->add_terms();
    term.set_name(name);
    term.set_value(value);
  }
  return message;
}

}  // namespace

HostPort ToHostPort(const tcp::endpoint& endpoint) {
  return {endpoint.address().to_string(), endpoint.port()};
}

absl::StatusOr<tcp::acceptor> ListenForRanks(Peers& peers, const HostPort& at) {
  ASSIGN_OR_RETURN(const std::vector<HostPort> addresses, at.Resolve());
  error_code error;
  for (const HostPort& address : addresses) {
    try {
      return tcp::acceptor(peers.loop, ToEndpoint(address));
    } catch (const boost::system::system_error& failure) {
      error = failure.code();
    }
  }
  return absl::UnavailableError(
      absl::StrCat("cannot listen on ", at.ToString(), ": ", error.message()));
}

absl::Status AcceptRanks(Peers& peers, tcp::acceptor acceptor, const RankIdentity& self,
                         const v1::RankMessage::Welcome& welcome, KeepWaiting keep_waiting) {
  const auto admission = std::make_shared<Admission>(peers, std::move(acceptor), self);
  admission->AcceptNext();
  absl::Status status;
  while (const std::optional<int> missing = admission->FirstMissingRank()) {
    status = keep_waiting(*missing);
    if (!status.ok()) break;
    peers.loop.run_one_for(kCheckPeriod);
  }
  admission->Close();
  RETURN_IF_ERROR(status);

  v1::RankMessage message;
  *message.mutable_welcome() = welcome;
  for (int rank = self.rank + 1; rank < peers.size(); ++rank) {
    peers.connections[rank]->Send(message);
  }
  peers.loop.poll();  // A new socket takes so short a message at once.
  return absl::OkStatus();
}

absl::StatusOr<v1::RankMessage::Welcome> DialRank(Peers& peers, int rank, const HostPort& address,
                                                  const RankIdentity& self,
                                                  KeepWaiting keep_waiting) {
  ASSIGN_OR_RETURN(tcp::socket socket, ConnectSocket(peers.loop, address));
  const auto connection = std::make_shared<RankConnection>(std::move(socket));
  // Shared with the callbacks, which run late if the wait is given up.
  const auto answer = std::make_shared<std::optional<absl::StatusOr<v1::RankMessage>>>();
  auto after_handshake = [connection, answer, hello = HelloOf(self)](const absl::Status& status) {
    if (!status.ok()) {
      answer->emplace(status);
      return;
    }
    // If sending fails, the read gives the better reason, such as a refused certificate.
    connection->Send(hello);
    connection->Receive(kMaxAnswerBytes, [answer](absl::StatusOr<v1::RankMessage> message) {
      answer->emplace(std::move(message));
    });
  };
  connection->Handshake(self.tls, asio::ssl::stream_base::client, std::move(after_handshake));
  while (!answer->has_value()) {
    if (absl::Status status = keep_waiting(rank); !status.ok()) {
      connection->Close();
      return status;
    }
    peers.loop.run_one_for(kCheckPeriod);
  }
  ASSIGN_OR_RETURN(const v1::RankMessage message, answer->value());
  if (!message.has_welcome()) return absl::InvalidArgumentError(message.failure());
  peers.connections[rank] = connection;
  return message.welcome();
}

}  // namespace tandem
