#include "router/sampling/grammar/message_socket.h"

#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <numeric>
#include <span>

#include "absl/strings/str_join.h"

namespace tandem {
namespace {

template <class T>
bool SendAll(int fd, std::span<T> values) {
  std::span<const std::byte> bytes = std::as_bytes(values);
  while (!bytes.empty()) {
    const ssize_t sent = TEMP_FAILURE_RETRY(send(fd, bytes.data(), bytes.size(), MSG_NOSIGNAL));
    if (sent < 0) return false;
    bytes = bytes.subspan(sent);
  }
  return true;
}

template <class T>
bool ReceiveAll(int fd, std::span<T> values) {
  std::span<std::byte> bytes = std::as_writable_bytes(values);
  while (!bytes.empty()) {
    const ssize_t received = TEMP_FAILURE_RETRY(recv(fd, bytes.data(), bytes.size(), 0));
    if (received <= 0) return false;
    bytes = bytes.subspan(received);
  }
  return true;
}

// What sendmsg and recvmsg need to pass one descriptor, which must travel with a byte of data.
struct DescriptorMessage {
  char byte = 0;
  iovec data = {&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control = {};
  msghdr header = {.msg_iov = &data,
                   .msg_iovlen = 1,
                   .msg_control = control.data(),
                   .msg_controllen = control.size()};
};

}  // namespace

absl::StatusOr<std::pair<MessageSocket, MessageSocket>> MessageSocket::MakePair() {
  std::array<int, 2> ends;
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return absl::ErrnoToStatus(errno, "cannot create a socket");
  }
  return std::pair(MessageSocket(ends[0]), MessageSocket(ends[1]));
}

MessageSocket::~MessageSocket() {
  if (fd_ >= 0) close(fd_);
}

// A message travels as the number of its strings, the size of each, and then all their bytes.
bool MessageSocket::Send(const Message& message) const {
  std::vector<size_t> header = {message.size()};
  for (const std::string& part : message) header.push_back(part.size());
  const std::string bytes = absl::StrJoin(message, "");
  return SendAll(fd_, std::span(header)) && SendAll(fd_, std::span(bytes));
}

std::optional<MessageSocket::Message> MessageSocket::Receive() const {
  size_t count = 0;
  if (!ReceiveAll(fd_, std::span(&count, 1))) return std::nullopt;
  std::vector<size_t> sizes(count);
  if (!ReceiveAll(fd_, std::span(sizes))) return std::nullopt;
  std::string bytes(std::reduce(sizes.begin(), sizes.end()), '\0');
  if (!ReceiveAll(fd_, std::span(bytes))) return std::nullopt;
  Message message;
  message.reserve(count);
  size_t start = 0;
  for (const size_t size : sizes) {
    message.push_back(bytes.substr(start, size));
    start += size;
  }
  return message;
}

bool MessageSocket::SendSocket(const MessageSocket& socket) const {
  DescriptorMessage message;
  cmsghdr* control = CMSG_FIRSTHDR(&message.header);
  control->cmsg_len = CMSG_LEN(sizeof(int));
  control->cmsg_level = SOL_SOCKET;
  control->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(control), &socket.fd_, sizeof(int));
  return TEMP_FAILURE_RETRY(sendmsg(fd_, &message.header, MSG_NOSIGNAL)) == 1;
}

std::optional<MessageSocket> MessageSocket::ReceiveSocket() const {
  DescriptorMessage message;
  if (TEMP_FAILURE_RETRY(recvmsg(fd_, &message.header, 0)) != 1) return std::nullopt;
  cmsghdr* control = CMSG_FIRSTHDR(&message.header);
  if (control == nullptr) return std::nullopt;
  int fd = -1;
  std::memcpy(&fd, CMSG_DATA(control), sizeof(int));
  return MessageSocket(fd);
}

}  // namespace tandem
