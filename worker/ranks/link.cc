#include "worker/ranks/link.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>

#include "absl/status/status_macros.h"

namespace tandem {
namespace {

constexpr uint32_t kMagic = 0x6d646e74;

// In the host's byte order: a rank with another one is not recognised.
struct Header {
  uint32_t magic;
  FrameKind kind;
  uint64_t payload_bytes;
};

}  // namespace

void Link::Send(FrameKind kind, std::string_view payload) {
  const Header header = {kMagic, kind, payload.size()};
  out_.append(reinterpret_cast<const char*>(&header), sizeof(header)).append(payload);
  Flush();
}

void Link::Flush() {
  size_t done = 0;
  for (ssize_t sent = 1; sent > 0 && done < out_.size(); done += std::max<ssize_t>(sent, 0)) {
    sent = stream_.Send(std::as_bytes(std::span(out_).subspan(done)));
    shaking_hands_ = sent < 0 && stream_.awaits_input();
  }
  out_.erase(0, done);
}

absl::Status Link::FinishSending(std::chrono::milliseconds timeout) {
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  for (Flush(); backlogged(); Flush()) {
    if (!stream_.failure().empty() || std::chrono::steady_clock::now() > deadline) {
      return absl::UnavailableError("a rank does not take this one's hello " + stream_.failure());
    }
    pollfd ready = events();
    poll(&ready, 1, 100);
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> Link::Fill(size_t bytes) {
  std::array<std::byte, 1 << 14> chunk;
  while (in_.size() < bytes) {
    const ssize_t count =
        stream_.Receive(std::span(chunk).first(std::min(chunk.size(), bytes - in_.size())));
    if (count < 0 && (errno == EAGAIN || errno == EINTR)) return false;
    if (!stream_.failure().empty()) {
      return absl::PermissionDeniedError("TLS failed: " + stream_.failure() +
                                         " (see --cluster-cert)");
    }
    if (count <= 0) return absl::UnavailableError("it closed its connection");
    in_.append(reinterpret_cast<const char*>(chunk.data()), count);
  }
  return true;
}

absl::StatusOr<std::optional<Frame>> Link::Receive(size_t max_payload_bytes) {
  Flush();
  Header header;
  ASSIGN_OR_RETURN(const bool has_header, Fill(sizeof(header)));
  if (!has_header) return std::nullopt;
  std::memcpy(&header, in_.data(), sizeof(header));
  if (header.magic != kMagic || header.payload_bytes > max_payload_bytes) {
    return absl::InvalidArgumentError("it does not speak the protocol of ranks");
  }
  ASSIGN_OR_RETURN(const bool complete, Fill(sizeof(header) + header.payload_bytes));
  if (!complete) return std::nullopt;
  return Frame{header.kind, std::exchange(in_, {}).substr(sizeof(header))};
}

}  // namespace tandem
