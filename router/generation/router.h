#pragma once

#include <memory>

#include "router/generation/api_keys.h"
#include "router/generation/dispatcher.h"
#include "router/generation/inference.h"
#include "router/generation/served_model.h"
#include "router/generation/task_pool.h"
#include "router/sampling/grammar/grammar_compiler.h"

namespace tandem {

// Prepares requests on its own threads and hands them to the dispatcher. Both of its arguments must
// outlive it.
class Router : public Inference {
 public:
  Router(const ServedModel& model, Dispatcher& dispatcher, ApiKeys keys = {});
  ~Router() override;

  // Whether every reply has been sent.
  bool idle() const { return ticket_.use_count() == 1; }

  Caller Identify(std::string_view authorization, std::string_view request_id) const override;
  CancelFunction Generate(v1::GenerateRequest request, std::shared_ptr<ResponseSink> sink) override;
  void Tokenize(v1::TokenizeRequest request, const Caller& caller,
                Callback<v1::TokenizeResponse> done) override;
  void Detokenize(v1::DetokenizeRequest request, const Caller& caller,
                  Callback<v1::DetokenizeResponse> done) override;
  v1::GetModelResponse GetModel() const override { return dispatcher_.GetModel(); }
  v1::GetStatusResponse GetStatus() const override { return dispatcher_.GetStatus(); }
  std::string Metrics() const override { return dispatcher_.Metrics(); }
  std::string_view Piece(TokenId token) const override { return model_.tokenizer->Piece(token); }

 private:
  void Prepare(Dispatcher::CallId id, const v1::GenerateRequest& request,
               const std::string& tenant);
  void Launch(Dispatcher::CallId id, Job job);

  const ServedModel& model_;
  Dispatcher& dispatcher_;
  const ApiKeys keys_;
  const std::shared_ptr<const void> ticket_ = std::make_shared<char>();
  TaskPool refusals_{1};  // They must not wait behind the work that there is too much of.
  TaskPool pool_;
  GrammarCompiler grammars_;  // Posts to the pool until it is destroyed.
};

}  // namespace tandem
