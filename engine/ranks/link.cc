#include "engine/ranks/link.h"

#include <sys/socket.h>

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
  if (out_.empty()) return;
  const ssize_t sent = send(socket_.fd(), out_.data(), out_.size(), MSG_NOSIGNAL);
  if (sent > 0) out_.erase(0, sent);
}

absl::StatusOr<bool> Link::Fill(size_t bytes) {
  std::array<char, 1 << 14> chunk;
  while (in_.size() < bytes) {
    const ssize_t count =
        recv(socket_.fd(), chunk.data(), std::min(chunk.size(), bytes - in_.size()), 0);
    if (count < 0 && (errno == EAGAIN || errno == EINTR)) return false;
    if (count <= 0) return absl::UnavailableError("it closed its connection");
    in_.append(chunk.data(), count);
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
