#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace tandem {

struct TestReply {
  int status = 0;  // 0 if the server closed the connection instead.
  std::string header;
  std::string body;
};

// A blocking connection to a port of this machine. A read that takes a minute fails the program.
class TestClient {
 public:
  explicit TestClient(int port);
  TestClient(const TestClient&) = delete;
  TestClient& operator=(const TestClient&) = delete;
  ~TestClient() { Close(); }

  void Send(std::string_view bytes) const;
  void Post(std::string_view path, std::string_view body) const;
  TestReply Get(std::string_view path);
  void Close();

  // A header, and the body if it has a length.
  TestReply ReadReply();
  TestReply ReadHeader();
  // The data of the next event of a chunked stream, without its name; empty at its end.
  std::string ReadEvent();
  std::vector<std::string> ReadEvents();
  std::string ReadUntilClosed();

 private:
  bool Fill();
  std::string Take(size_t bytes);
  std::string TakeThrough(std::string_view end);

  int socket_;
  std::string input_;
};

}  // namespace tandem
