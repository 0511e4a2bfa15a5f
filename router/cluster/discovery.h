#pragma once

#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "proto/runtime/mutex.h"

namespace tandem {

// Turns a list of HOST:PORT and dns:///NAME:PORT into the addresses of replicas. Each address of a
// name is one replica, and a thread looks the names up every second. Thread-safe.
class Discovery {
 public:
  // Gives no addresses if the look-up fails.
  using Resolver = std::function<std::vector<std::string>(const std::string& name_and_port)>;

  explicit Discovery(const std::vector<std::string>& targets, Resolver resolve = ResolveByDns);

  // In the order of the list. A name keeps its last addresses while it has none, so that a failure
  // of DNS takes no healthy replica away.
  std::vector<std::string> addresses() const;

 private:
  static std::vector<std::string> ResolveByDns(const std::string& name_and_port);
  void Follow(const std::stop_token& stop, const std::vector<std::string>& targets,
              const Resolver& resolve);

  mutable Mutex mutex_;
  std::vector<std::vector<std::string>> found_ ABSL_GUARDED_BY(mutex_);  // For each target.
  std::jthread thread_;
};

}  // namespace tandem
