// Stands in for many replicas, so that a router can be measured alone. In each step, each gives
// every sequence that has credit one more token.

#include <grpcpp/grpcpp.h>

#include <chrono>
#include <cmath>
#include <iostream>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/log/check.h"
#include "absl/strings/str_join.h"
#include "proto/model_files/model_identity.h"
#include "tandem/v1/worker.grpc.pb.h"

ABSL_FLAG(std::string, model, "", "The folder of the router's model.");
ABSL_FLAG(int, replicas, 1, "How many ports to serve.");
ABSL_FLAG(int, vocab_size, 49152, "The router's.");
ABSL_FLAG(int, step_ms, 100, "The time of a step.");

namespace tandem {
namespace {

constexpr std::chrono::milliseconds kHeartbeatPeriod(100);  // A real worker's.

struct Sequence {
  uint32_t prompt = 0;
  uint32_t output = 0;
  uint32_t credit = 0;
};

class Script {
 public:
  void Apply(const v1::SessionRequest& request) {
    const std::lock_guard lock(mutex_);
    for (const v1::Order& order : request.orders()) {
      const v1::OpenOrder& open = order.open();
      if (order.has_open()) {
        sequences_[order.sequence()] = {static_cast<uint32_t>(open.prompt_size()),
                                        static_cast<uint32_t>(open.committed_size()),
                                        open.step().credit()};
      } else if (order.has_step()) {
        sequences_[order.sequence()].credit = order.step().credit();
      } else {
        sequences_.erase(order.sequence());
      }
    }
  }

  v1::SessionResponse Step() {
    const std::lock_guard lock(mutex_);
    v1::SessionResponse response;
    for (auto& [id, sequence] : sequences_) {
      if (sequence.output >= sequence.credit) continue;
      v1::Report& report = *response.add_reports();
      report.set_sequence(id);
      v1::Row& row = *report.add_rows();
      row.set_position(sequence.prompt + sequence.output++);
      row.add_candidates()->set_id((id * 31 + row.position() * 7919) %
                                   absl::GetFlag(FLAGS_vocab_size));
      row.set_bound(-INFINITY);
    }
    return response;
  }

 private:
  std::mutex mutex_;
  std::map<uint64_t, Sequence> sequences_;
};

v1::SessionResponse Greeting() {
  const absl::StatusOr<ModelIdentity> identity = ModelIdentity::Of(absl::GetFlag(FLAGS_model));
  CHECK_OK(identity.status());
  v1::SessionResponse greeting;
  v1::ReplicaInfo& info = *greeting.mutable_replica();
  info.set_protocol_version(v1::PROTOCOL_VERSION_CURRENT);
  info.set_weights_hash(identity->weights);
  info.mutable_settings()->insert(identity->settings.begin(), identity->settings.end());
  info.set_vocab_size(absl::GetFlag(FLAGS_vocab_size));
  info.set_context_length(1 << 20);
  info.set_cache_tokens(1 << 30);
  return greeting;
}

class Service : public v1::WorkerService::Service {
  grpc::Status Session(
      grpc::ServerContext* /*context*/,
      grpc::ServerReaderWriter<v1::SessionResponse, v1::SessionRequest>* stream) override {
    static const v1::SessionResponse kGreeting = Greeting();
    stream->Write(kGreeting);
    Script script;
    const std::jthread stepper([&](const std::stop_token& stop) {
      const std::chrono::milliseconds period(absl::GetFlag(FLAGS_step_ms));
      auto next_heartbeat = std::chrono::steady_clock::now();
      for (auto next = std::chrono::steady_clock::now(); !stop.stop_requested();) {
        next = std::max(next + period, std::chrono::steady_clock::now());
        std::this_thread::sleep_until(next);
        v1::SessionResponse response = script.Step();
        if (next >= next_heartbeat) {
          response.mutable_heartbeat();
          next_heartbeat = next + kHeartbeatPeriod;
        }
        if (response.has_heartbeat() || !response.reports().empty()) stream->Write(response);
      }
    });
    for (v1::SessionRequest request; stream->Read(&request);) script.Apply(request);
    return grpc::Status::OK;
  }
};

}  // namespace
}  // namespace tandem

int main(int argc, char** argv) {
  absl::ParseCommandLine(argc, argv);
  tandem::Service service;
  grpc::ServerBuilder builder;
  std::vector<int> ports(absl::GetFlag(FLAGS_replicas));
  for (int& port : ports)
    builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port);
  builder.SetMaxReceiveMessageSize(-1);
  builder.RegisterService(&service);
  const std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  std::cout << "127.0.0.1:" << absl::StrJoin(ports, ",127.0.0.1:") << '\n' << std::flush;
  server->Wait();
}
