#include "tests/router/api/http/test_client.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <utility>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"

namespace tandem {

TestClient::TestClient(int port) : socket_(socket(AF_INET, SOCK_STREAM, 0)) {
  const timeval limit{.tv_sec = 60};
  PCHECK(setsockopt(socket_, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit) == 0);
  const sockaddr_in address{
      .sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
  PCHECK(connect(socket_, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0);
}

void TestClient::Send(std::string_view bytes) const {
  PCHECK(send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL) == std::ssize(bytes));
}

void TestClient::Post(std::string_view path, std::string_view body) const {
  Send(absl::StrCat("POST ", path, " HTTP/1.1\r\nContent-Length: ", body.size(), "\r\n\r\n", body));
}

TestReply TestClient::Get(std::string_view path) {
  Send(absl::StrCat("GET ", path, " HTTP/1.1\r\n\r\n"));
  return ReadReply();
}

void TestClient::Close() {
  if (socket_ >= 0) close(std::exchange(socket_, -1));
}

TestReply TestClient::ReadHeader() {
  TestReply reply{.header = TakeThrough("\r\n\r\n")};
  if (reply.header.starts_with("HTTP/1.1 ")) reply.status = std::stoi(reply.header.substr(9));
  return reply;
}

TestReply TestClient::ReadReply() {
  constexpr std::string_view kLength = "Content-Length: ";
  TestReply reply = ReadHeader();
  if (const size_t at = reply.header.find(kLength); at != std::string::npos) {
    reply.body = Take(std::stoul(reply.header.substr(at + kLength.size())));
  }
  return reply;
}

std::string TestClient::ReadEvent() {
  std::string chunk = Take(std::stoul(TakeThrough("\r\n"), nullptr, 16));
  CHECK_EQ(Take(2), "\r\n");
  if (chunk.empty()) return "";
  if (chunk.starts_with("event: ")) chunk.erase(0, chunk.find('\n') + 1);
  CHECK(chunk.starts_with("data: ") && chunk.find('\n') == chunk.size() - 2) << chunk;
  return chunk.substr(6, chunk.size() - 8);
}

std::vector<std::string> TestClient::ReadEvents() {
  std::vector<std::string> events;
  for (std::string event = ReadEvent(); !event.empty(); event = ReadEvent()) {
    events.push_back(event);
  }
  return events;
}

std::string TestClient::ReadUntilClosed() { return Take(std::string::npos); }

bool TestClient::Fill() {
  std::array<char, 1 << 16> buffer;
  const ssize_t bytes = recv(socket_, buffer.data(), buffer.size(), 0);
  PCHECK(bytes >= 0 || errno == ECONNRESET);
  if (bytes > 0) input_.append(buffer.data(), bytes);
  return bytes > 0;
}

std::string TestClient::Take(size_t bytes) {
  while (input_.size() < bytes && Fill()) {
  }
  std::string taken = input_.substr(0, bytes);
  input_.erase(0, bytes);
  return taken;
}

std::string TestClient::TakeThrough(std::string_view end) {
  while (input_.find(end) == std::string::npos) {
    if (!Fill()) return "";
  }
  return Take(input_.find(end) + end.size());
}

}  // namespace tandem
