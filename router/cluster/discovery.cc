#include "router/cluster/discovery.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>

#include "absl/log/log.h"
#include "proto/runtime/host_port.h"

namespace tandem {
namespace {

constexpr std::string_view kDnsScheme = "dns:///";
constexpr std::chrono::seconds kLookUpPeriod(1);

bool IsDnsName(const std::string& target) { return target.starts_with(kDnsScheme); }

}  // namespace

Discovery::Discovery(const std::vector<std::string>& targets, Resolver resolve) {
  for (const std::string& target : targets) {
    found_.push_back(IsDnsName(target) ? std::vector<std::string>() : std::vector{target});
  }
  if (std::ranges::none_of(targets, IsDnsName)) return;
  thread_ = std::jthread([this, targets, resolve = std::move(resolve)](
                             const std::stop_token& stop) { Follow(stop, targets, resolve); });
}

std::vector<std::string> Discovery::addresses() const {
  const MutexLock lock(mutex_);
  std::vector<std::string> all;
  for (const std::vector<std::string>& some : found_) {
    all.insert(all.end(), some.begin(), some.end());
  }
  return all;
}

std::vector<std::string> Discovery::ResolveByDns(const std::string& name_and_port) {
  const std::optional<HostPort> name = HostPort::Parse(name_and_port);
  if (!name) return {};
  std::vector<HostPort> endpoints = name->Resolve().value_or(std::vector<HostPort>());
  // A host with both kinds of address is still one replica.
  const auto is_v6 = [](const HostPort& at) { return at.host.find(':') != std::string::npos; };
  if (!std::ranges::all_of(endpoints, is_v6)) std::erase_if(endpoints, is_v6);
  std::vector<std::string> addresses(endpoints.size());
  std::ranges::transform(endpoints, addresses.begin(), &HostPort::ToString);
  return addresses;
}

void Discovery::Follow(const std::stop_token& stop, const std::vector<std::string>& targets,
                       const Resolver& resolve) {
  std::condition_variable_any sleep;  // Only `stop` ends a wait on it early.
  while (!stop.stop_requested()) {
    for (size_t i = 0; i < targets.size(); ++i) {
      if (!IsDnsName(targets[i])) continue;
      std::vector<std::string> addresses = resolve(targets[i].substr(kDnsScheme.size()));
      std::ranges::sort(addresses);
      if (addresses.empty()) {
        LOG_EVERY_N_SEC(WARNING, 30) << targets[i] << " has no address";
        continue;
      }
      const MutexLock lock(mutex_);
      found_[i] = std::move(addresses);
    }
    const MutexLock lock(mutex_);
    sleep.wait_for(mutex_, stop, kLookUpPeriod, [] { return false; });
  }
}

}  // namespace tandem
