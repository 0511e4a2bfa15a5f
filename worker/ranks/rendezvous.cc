#include "worker/ranks/rendezvous.h"

#include <algorithm>
#include <deque>
#include <thread>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"

namespace tandem {
namespace {

using Clock = std::chrono::steady_clock;

// Long enough for another host to pull an image.
constexpr std::chrono::minutes kJoinWithin(30);
constexpr std::chrono::milliseconds kRetryPeriod(100);
constexpr std::chrono::seconds kDialWithin(5);
constexpr int kLogPeriodSeconds = 10;
constexpr size_t kMaxHelloBytes = 1 << 12;
// Connections that have not said hello. More push the oldest out.
constexpr size_t kMaxStrangers = 256;

// The rank that `hello` is from, if it may join.
absl::StatusOr<int> Judge(const Frame& hello, int first, const Terms& terms,
                          const std::vector<Link>& links) {
  const std::pair<std::string_view, std::string_view> parts =
      absl::StrSplit(hello.payload, absl::MaxSplits('\n', 1));
  int rank = 0;
  if (hello.kind != FrameKind::kHello || !absl::SimpleAtoi(parts.first, &rank)) {
    return absl::InvalidArgumentError("it did not say which rank it is");
  }
  Terms theirs;
  for (const std::string_view line : absl::StrSplit(parts.second, '\n')) {
    const std::pair<std::string, std::string> term = absl::StrSplit(line, '\t');
    theirs.insert(term);
  }
  for (const auto& [name, value] : terms) {
    if (theirs[name] == value) continue;
    return absl::InvalidArgumentError(absl::StrCat(name, " is ", absl::CEscape(theirs[name]),
                                                   " on rank ", rank, " but ", value, " on rank ",
                                                   first - 1));
  }
  if (rank < first || rank >= links.size() || links[rank].open()) {
    return absl::InvalidArgumentError(absl::StrCat("the place of rank ", rank, " is not free"));
  }
  return rank;
}

// Returns whether the stranger has yet to speak. If not, it has been seated or is to be dropped.
bool Hear(Link& stranger, int first, const Terms& terms, std::vector<Link>& links) {
  const absl::StatusOr<std::optional<Frame>> frame = stranger.Receive(kMaxHelloBytes);
  if (absl::IsPermissionDenied(frame.status())) {
    LOG_EVERY_N_SEC(WARNING, 1) << "refused a rank: " << frame.status().message();
  }
  if (!frame.ok() || !frame->has_value()) return frame.ok();
  if (const absl::StatusOr<int> rank = Judge(**frame, first, terms, links); rank.ok()) {
    links[*rank] = std::move(stranger);
  } else {
    LOG(WARNING) << "refused a rank: " << rank.status().message();
    stranger.Send(FrameKind::kFailure, rank.status().message());
  }
  return false;
}

// Unavailable if it is worth trying again.
absl::StatusOr<Link> TryToJoin(const Endpoint& leader, int rank, const Terms& terms,
                               const TlsIdentity* tls, Clock::time_point deadline) {
  ASSIGN_OR_RETURN(Socket socket, Socket::Dial(leader, kDialWithin));
  Link link(std::move(socket), tls);
  SendHello(link, rank, terms);
  while (Clock::now() < deadline) {
    pollfd events = link.events();
    poll(&events, 1, kRetryPeriod.count());
    ASSIGN_OR_RETURN(const std::optional<Frame> answer, link.Receive(4 * kMaxHelloBytes));
    if (!answer) continue;
    if (answer->kind == FrameKind::kWelcome) return link;
    // Dialling a free port of this host can connect a socket to itself.
    if (answer->kind == FrameKind::kHello) return absl::UnavailableError("nothing listens there");
    return absl::InvalidArgumentError(answer->payload);
  }
  return absl::UnavailableError("other ranks are missing");
}

}  // namespace

void SendHello(Link& link, int rank, const Terms& terms) {
  link.Send(FrameKind::kHello,
            absl::StrCat(rank, "\n", absl::StrJoin(terms, "\n", absl::PairFormatter("\t"))));
}

absl::StatusOr<std::vector<Link>> AdmitRanks(const Socket& door, int first, int size,
                                             const Terms& terms,
                                             absl::FunctionRef<absl::Status(int)> keep_waiting,
                                             const TlsIdentity* tls) {
  std::vector<Link> links(size);
  std::deque<Link> strangers;
  for (;;) {
    const auto missing =
        std::find_if_not(links.begin() + first, links.end(), std::mem_fn(&Link::open));
    if (missing == links.end()) return links;
    RETURN_IF_ERROR(keep_waiting(missing - links.begin()));

    std::vector<pollfd> events = {{.fd = door.fd(), .events = POLLIN}};
    for (const Link& stranger : strangers) events.push_back(stranger.events());
    poll(events.data(), events.size(), kRetryPeriod.count());
    for (Link& link : links) {
      if (link.open() && !link.Receive(0).ok()) link = Link();
    }
    if (std::optional<Socket> socket = door.Accept()) {
      strangers.emplace_back(*std::move(socket), tls, ByteStream::Side::kServer);
    }
    for (Link& stranger : std::exchange(strangers, {})) {
      if (Hear(stranger, first, terms, links)) strangers.push_back(std::move(stranger));
    }
    if (strangers.size() > kMaxStrangers) strangers.pop_front();
  }
}

absl::StatusOr<std::vector<Link>> AwaitFollowers(const Socket& door, int size, const Terms& terms,
                                                 const TlsIdentity* tls) {
  const Clock::time_point deadline = Clock::now() + kJoinWithin;
  const auto keep_waiting = [&](int missing) {
    LOG_EVERY_N_SEC(INFO, kLogPeriodSeconds) << "waiting for rank " << missing << " of " << size;
    if (Clock::now() < deadline) return absl::OkStatus();
    return absl::DeadlineExceededError(
        absl::StrCat("rank ", missing, " has not joined in ", kJoinWithin.count(), " minutes"));
  };
  ASSIGN_OR_RETURN(std::vector<Link> links, AdmitRanks(door, 1, size, terms, keep_waiting, tls));
  for (int rank = 1; rank < size; ++rank) links[rank].Send(FrameKind::kWelcome);
  return links;
}

absl::StatusOr<Link> JoinLeader(const Endpoint& leader, int rank, const Terms& terms,
                                const TlsIdentity* tls) {
  const Clock::time_point deadline = Clock::now() + kJoinWithin;
  for (;; std::this_thread::sleep_for(kRetryPeriod)) {
    absl::StatusOr<Link> link = TryToJoin(leader, rank, terms, tls, deadline);
    if (link.ok()) return link;
    const std::string_view why = link.status().message();
    if (!absl::IsUnavailable(link.status()) || Clock::now() >= deadline) {
      return absl::Status(link.status().code(),
                          absl::StrCat("cannot join the leader at ", leader.ToString(), ": ", why));
    }
    LOG_EVERY_N_SEC(INFO, kLogPeriodSeconds) << "waiting for the leader: " << why;
  }
}

}  // namespace tandem
