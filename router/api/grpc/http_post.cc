#include "router/api/grpc/http_post.h"

#include <deque>
#include <string>
#include <utility>

#include "proto/runtime/mutex.h"

namespace tandem {
namespace {

// After so many tasks a call gives its thread up, so that a busy one starves no other request.
constexpr int kTasksInATurn = 16;

// Stands in for an HTTP connection. Its tasks run one at a time on the router's pools, and all but
// its Mailbox methods belong to those tasks.
class PostExchange final : public Exchange,
                           public Mailbox,
                           public std::enable_shared_from_this<PostExchange> {
 public:
  PostExchange(std::shared_ptr<GrpcCall> call, Inference& inference)
      : inference_(inference), caller_(WithoutTicket(call->caller())), call_(std::move(call)) {}

  void Start(HttpRequest request, HttpApi& api) {
    call_->StopWith([weak = weak_from_this()] {
      const std::shared_ptr<PostExchange> self = weak.lock();
      if (self) self->Post([exchange = self.get()] { exchange->End(absl::CancelledError()); });
    });
    Post([this, &api, request = std::move(request)]() mutable {
      pending_ = api.Handle(std::move(request), *this);
    });
  }

  void Post(absl::AnyInvocable<void()> task) override {
    {
      const MutexLock lock(mutex_);
      if (closed_) return;
      tasks_.push_back(std::move(task));
      if (std::exchange(running_, true)) return;
    }
    RunSoon();
  }
  size_t backlog() const override { return 0; }

  void Reply(const HttpReply& reply) override { Answer(reply.status, reply.body); }
  void ReplyWithJson(absl::Cord json) override { Answer(200, std::string(json)); }
  void SendEvent(ServerEvent /*event*/) override {
    End(absl::InvalidArgumentError("stream must be false in Post; see StreamGenerate"));
  }
  void EndEvents() override {}
  std::shared_ptr<Mailbox> mailbox() const override {
    return std::const_pointer_cast<PostExchange>(shared_from_this());
  }

 private:
  // Sinks may keep their mailbox for a while, which must not hold up a drain.
  static Caller WithoutTicket(Caller caller) {
    caller.ticket = nullptr;
    return caller;
  }

  void Answer(int status, std::string body) {
    v1::PostResponse response;
    response.set_status_code(status);
    response.set_body_json(std::move(body));
    call_->Reply({ToSlice(response)});
    answered_ = true;
  }

  void End(absl::Status status) {
    call_->End(std::move(status));
    answered_ = true;
  }

  void RunSoon() {
    inference_.Offload(caller_, [self = shared_from_this()] { self->RunTasks(); });
  }

  void RunTasks() {
    for (int done = 0; !answered_; ++done) {
      if (done == kTasksInATurn) return RunSoon();
      absl::AnyInvocable<void()> task;
      {
        const MutexLock lock(mutex_);
        running_ = !tasks_.empty();
        if (!running_) return;
        task = std::move(tasks_.front());
        tasks_.pop_front();
      }
      task();
    }
    std::deque<absl::AnyInvocable<void()>> dropped;
    {
      const MutexLock lock(mutex_);
      closed_ = true;
      dropped.swap(tasks_);
    }
    pending_ = nullptr;  // It owns this exchange, as its mailbox.
    call_ = nullptr;
  }

  Inference& inference_;
  const Caller caller_;
  std::shared_ptr<GrpcCall> call_;
  std::shared_ptr<PendingReply> pending_;
  bool answered_ = false;

  Mutex mutex_;
  std::deque<absl::AnyInvocable<void()>> tasks_ ABSL_GUARDED_BY(mutex_);
  bool running_ ABSL_GUARDED_BY(mutex_) = false;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace

void AnswerPost(const std::shared_ptr<GrpcCall>& call, const v1::PostRequest& request, HttpApi& api,
                Inference& inference) {
  MemoryLease lease(call->caller().memory);
  const absl::Status room = lease.Resize(request.body_json().size(), "the body");
  if (!room.ok()) return call->End(room);
  std::make_shared<PostExchange>(call, inference)
      ->Start({"POST", request.path(), request.body_json(), std::move(lease), call->caller()}, api);
}

}  // namespace tandem
