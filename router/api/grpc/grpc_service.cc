#include "router/api/grpc/grpc_service.h"

#include <grpcpp/impl/server_callback_handlers.h>
#include <grpcpp/impl/service_type.h>

#include <algorithm>
#include <atomic>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "router/api/grpc/grpc_call.h"
#include "router/api/grpc/http_post.h"
#include "router/request/memory_estimates.h"

namespace tandem {
namespace {

using CallPointer = std::shared_ptr<GrpcCall>;

// A deadline at least this far away counts as none.
constexpr std::chrono::years kNoDeadline(1);
// A message up to this size is parsed on the thread that brings it.
constexpr size_t kMaxInlineParseBytes = size_t{16} << 10;

class StreamSink final : public ResponseSink {
 public:
  explicit StreamSink(CallPointer call) : ResponseSink(call->caller()), call_(std::move(call)) {}

  void OnResponse(v1::GenerateResponse piece) override { call_->Send(piece); }
  void OnDone(absl::Status status) override { call_->End(std::move(status)); }
  size_t backlog() const override { return call_->backlog(); }

 private:
  const CallPointer call_;
};

// Gathers the one reply of a unary call. Protobuf parses concatenated messages as one merged
// message. So tokens are kept serialized, in a sixth of the memory, and nothing large is left to do
// at the end.
class UnarySink final : public ResponseSink {
 public:
  explicit UnarySink(CallPointer call) : ResponseSink(call->caller()), call_(std::move(call)) {}

  void OnResponse(v1::GenerateResponse piece) override {
    constexpr size_t kPartBytes = size_t{16} << 10;
    v1::GenerateResponse tokens;
    tokens.mutable_tokens()->Swap(piece.mutable_tokens());
    tokens.mutable_prompt_logprobs()->Swap(piece.mutable_prompt_logprobs());
    if (piece.has_routed_experts()) {
      tokens.set_allocated_routed_experts(piece.release_routed_experts());
    }
    bytes_ += tokens.ByteSizeLong() + 2 * piece.ByteSizeLong();
    if (!call_->ReserveReply(bytes_)) {
      parts_.clear();
      rest_ = v1::GenerateResponse();
      return;
    }
    AppendResponse(std::move(piece), rest_);
    next_part_ += tokens.SerializeAsString();
    if (next_part_.size() >= kPartBytes) parts_.emplace_back(std::exchange(next_part_, {}));
  }

  void OnDone(absl::Status status) override {
    if (!status.ok()) return call_->End(std::move(status));
    parts_.emplace_back(next_part_);
    parts_.push_back(ToSlice(rest_));
    call_->Reply(parts_);
  }

  size_t backlog() const override { return 0; }

 private:
  const CallPointer call_;
  std::vector<grpc::Slice> parts_;
  std::string next_part_;
  v1::GenerateResponse rest_;  // All but the tokens.
  size_t bytes_ = 0;
};

// The result owns `lease`, which is resized to the memory that the parsed request holds.
template <class Request>
absl::StatusOr<std::shared_ptr<const Request>> ParseRequest(GrpcCall::Bytes buffer,
                                                            MemoryLease lease) {
  struct Held {
    MemoryLease lease;
    Request request;
  };
  const auto held = std::make_shared<Held>(std::move(lease));
  {
    grpc::Slice slice;
    if (!buffer->DumpToSingleSlice(&slice).ok()) return absl::InternalError("the request is lost");
    buffer.reset();
    const std::string_view wire(reinterpret_cast<const char*>(slice.begin()), slice.size());
    const size_t parsed_bytes = BytesToParseMessage(wire, *Request::descriptor());
    RETURN_IF_ERROR(held->lease.Resize(wire.size() + parsed_bytes, "the message"));
    if (!held->request.ParseFromString(wire)) {
      return absl::InvalidArgumentError(
          absl::StrCat("the message is not a valid ", Request::descriptor()->full_name()));
    }
  }
  RETURN_IF_ERROR(held->lease.Resize(BytesHeldBy(held->request), "the message"));
  return std::shared_ptr<const Request>(held, &held->request);
}

template <class Response>
void Answer(GrpcCall& call, const absl::StatusOr<Response>& response) {
  if (response.ok()) {
    call.Reply({ToSlice(*response)});
  } else {
    call.End(response.status());
  }
}

// The generated service would have gRPC read and parse a whole request before anyone could ask
// whose it is, or whether there is memory for it. So each method is declared as a stream of bytes
// in both directions, which is the same on the wire.
class Service : public grpc::Service {
 public:
  Service(Inference& inference, HttpApi& http_api, std::shared_ptr<MemoryBudget> budget,
          OriginPolicy origins)
      : inference_(inference),
        http_api_(http_api),
        origins_(std::move(origins)),
        uploads_(std::move(budget), kMaxGrpcRequestBytes) {
    Add("/tandem.v1.InferenceService/Generate", &Service::Generate<UnarySink>);
    Add("/tandem.v1.InferenceService/StreamGenerate", &Service::Generate<StreamSink>);
    Add("/tandem.v1.InferenceService/Tokenize", &Service::Tokenize);
    Add("/tandem.v1.InferenceService/Detokenize", &Service::Detokenize);
    Add("/tandem.v1.InferenceService/GetModel", &Service::GetModel);
    Add("/tandem.v1.InferenceService/GetStatus", &Service::GetStatus);
    Add("/tandem.v1.InferenceService/Post", &Service::Post);
    Add("/tandem.v1.InferenceService/LoadAdapter", &Service::Update<v1::LoadAdapterRequest>);
    Add("/tandem.v1.InferenceService/UnloadAdapter", &Service::Update<v1::UnloadAdapterRequest>);
    Add("/tandem.v1.InferenceService/UpdateWeights", &Service::Update<v1::UpdateWeightsRequest>);
    Add("/tandem.v1.InferenceService/Pause", &Service::Update<v1::PauseRequest>);
    Add("/tandem.v1.InferenceService/Resume", &Service::Update<v1::ResumeRequest>);
  }

 private:
  template <class Request>
  using Method = void (Service::*)(const CallPointer&, const std::shared_ptr<const Request>&);

  template <class Request>
  void Add(const char* path, Method<Request> method) {
    using grpc::internal::RpcServiceMethod;
    using Handler = grpc::internal::CallbackBidiHandler<grpc::ByteBuffer, grpc::ByteBuffer>;
    AddMethod(new RpcServiceMethod(path, RpcServiceMethod::BIDI_STREAMING, nullptr));
    MarkMethodRawCallback(methods_added_++,
                          new Handler([this, method](grpc::CallbackServerContext* context) {
                            return Begin(*context, method);
                          }));
  }

  template <class Request>
  GrpcCall* Begin(grpc::CallbackServerContext& context, Method<Request> method) {
    const CallPointer call =
        GrpcCall::Create(Identify(context), context, starters_[++calls_ % starters_.size()]);
    if (call->caller().access.ok()) {
      call->Read(uploads_, std::bind_front(&Service::OnRequest<Request>, this, method));
    } else if constexpr (std::is_same_v<Request, v1::GenerateRequest>) {
      // An empty request goes to the router, which refuses, counts and logs it.
      (this->*method)(call, std::make_shared<Request>());
    } else {
      call->End(call->caller().access);
    }
    return call.get();
  }

  Caller Identify(grpc::CallbackServerContext& context) const {
    const auto header = [&](const char* name) {
      const auto found = context.client_metadata().find(name);
      if (found == context.client_metadata().end()) return std::string_view();
      return std::string_view(found->second.data(), found->second.size());
    };
    Caller caller = inference_.Identify(header("authorization"), header("x-request-id"));
    caller.access.Update(
        origins_.Check({.origin = header("origin"), .fetch_site = header("sec-fetch-site")}));
    context.AddTrailingMetadata("x-request-id", caller.request_id);
    const auto left = context.deadline() - std::chrono::system_clock::now();
    if (left < kNoDeadline) caller.deadline = std::chrono::steady_clock::now() + left;
    return caller;
  }

  template <class Request>
  void OnRequest(Method<Request> method, const CallPointer& call, GrpcCall::Bytes buffer) {
    const size_t bytes = buffer->Length();
    MemoryLease lease(call->caller().memory);
    // The message is held twice: as the slices that arrived, and joined for the parser.
    const absl::Status room = lease.Resize(2 * bytes, "the message");
    if (!room.ok()) return call->End(room);
    auto serve = [this, method, call, buffer = std::move(buffer),
                  lease = std::move(lease)]() mutable {
      const auto request = ParseRequest<Request>(std::move(buffer), std::move(lease));
      if (request.ok()) {
        (this->*method)(call, *request);
      } else {
        call->End(request.status());
      }
    };
    if (bytes <= kMaxInlineParseBytes) {
      serve();
    } else {
      inference_.Offload(call->caller(), std::move(serve));
    }
  }

  template <class Sink>
  void Generate(const CallPointer& call, const Inference::SharedRequest& request) {
    const std::shared_ptr<ChoiceSource> source = inference_.Share(request, nullptr);
    call->StopWith(source->Generate(request->choice(), std::make_shared<Sink>(call)));
  }

  void Tokenize(const CallPointer& call,
                const std::shared_ptr<const v1::TokenizeRequest>& request) {
    inference_.Offload(call->caller(), [this, call, request] {
      Answer(*call, inference_.Tokenize(*request, call->caller()));
    });
  }

  void Detokenize(const CallPointer& call,
                  const std::shared_ptr<const v1::DetokenizeRequest>& request) {
    inference_.Offload(call->caller(), [this, call, request] {
      Answer(*call, inference_.Detokenize(*request, call->caller()));
    });
  }

  void GetModel(const CallPointer& call,
                const std::shared_ptr<const v1::GetModelRequest>& /*request*/) {
    call->Reply({ToSlice(inference_.GetModel())});
  }

  void GetStatus(const CallPointer& call,
                 const std::shared_ptr<const v1::GetStatusRequest>& /*request*/) {
    call->Reply({ToSlice(inference_.GetStatus())});
  }

  void Post(const CallPointer& call, const std::shared_ptr<const v1::PostRequest>& request) {
    AnswerPost(call, *request, http_api_, inference_);
  }

  // The change goes on if the call is cancelled.
  template <class Request>
  void Update(const CallPointer& call, const std::shared_ptr<const Request>& request) {
    call->StopWith([weak = std::weak_ptr(call)] {
      if (const CallPointer cancelled = weak.lock()) cancelled->End(absl::CancelledError());
    });
    inference_.Update(call->caller(), *request, [call](const auto& done) { Answer(*call, done); });
  }

  Inference& inference_;
  HttpApi& http_api_;
  const OriginPolicy origins_;
  int methods_added_ = 0;
  std::vector<WriteStarter> starters_{std::clamp(std::thread::hardware_concurrency() / 2, 1U, 8U)};
  std::atomic<size_t> calls_ = 0;
  UploadWatch uploads_;
};

}  // namespace

std::unique_ptr<grpc::Service> NewGrpcService(Inference& inference, HttpApi& http_api,
                                              std::shared_ptr<MemoryBudget> budget,
                                              OriginPolicy origins) {
  return std::make_unique<Service>(inference, http_api, std::move(budget), std::move(origins));
}

}  // namespace tandem
