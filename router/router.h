#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <optional>

#include "router/dispatch/dispatcher.h"
#include "router/dispatch/preparer.h"
#include "router/dispatch/updater.h"
#include "router/request/api_keys.h"
#include "router/request/inference.h"
#include "router/request/memory_budget.h"
#include "router/request/served_model.h"

namespace tandem {

struct RouterOptions {
  ApiKeys keys;
  // For all that requests make the router hold. Half is set aside for grammars.
  size_t memory_bytes = size_t{4} << 30;
  int max_queue = AdmissionLimits().max_queue;
  ApiKeys admin_keys;
  std::filesystem::path updates_dir;  // Empty if it takes no updates.
};

// Identifies callers, and has their requests prepared and dispatched. The model and the dispatcher
// must outlive it.
class Router : public Inference {
 public:
  Router(const ServedModel& model, Dispatcher& dispatcher, RouterOptions options = {});

  // Whether every reply has been sent.
  bool idle() const { return ticket_.use_count() == 1; }
  const std::shared_ptr<MemoryBudget>& budget() const { return budget_; }

  Caller Identify(std::string_view authorization, std::string_view request_id) const override;
  void Offload(const Caller& caller, absl::AnyInvocable<void()> task) override;
  std::shared_ptr<ChoiceSource> Share(SharedRequest prompt, SharedRequest settings) override;
  size_t ChoicesAtOnce() const override;
  absl::StatusOr<v1::TokenizeResponse> Tokenize(const v1::TokenizeRequest& request,
                                                const Caller& caller) const override;
  absl::StatusOr<v1::DetokenizeResponse> Detokenize(const v1::DetokenizeRequest& request,
                                                    const Caller& caller) const override;
  v1::GetModelResponse GetModel() const override;
  v1::GetStatusResponse GetStatus() const override { return dispatcher_.GetStatus(); }
  TrainerDefaults trainer_defaults() const override { return model_.options.trainer; }
  absl::Status CheckMayUpdate(const Caller& caller) const override;
  void Update(const Caller& caller, const UpdateRequest& request, OnUpdated done) override;
  std::string Metrics() const override;
  std::string_view Piece(TokenId token) const override { return model_.tokenizer->Piece(token); }

 private:
  const ServedModel& model_;
  Dispatcher& dispatcher_;
  const RouterOptions options_;
  const std::shared_ptr<MemoryBudget> budget_;
  // Each caller holds a copy until its reply has been sent.
  const std::shared_ptr<const void> ticket_ = std::make_shared<char>();
  Preparer preparer_;  // Its tasks use the rest until it is destroyed.
  Updater updater_;
  // Set if it takes updates. Its tasks wait for replicas, until the dispatcher stops.
  std::optional<TaskPool> update_threads_;
};

}  // namespace tandem
