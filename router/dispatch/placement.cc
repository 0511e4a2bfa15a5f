#include "router/dispatch/placement.h"

#include <algorithm>
#include <tuple>
#include <vector>

#include "absl/strings/str_cat.h"

namespace tandem {
namespace {

// A replica's own sequences slow down while it replays those of a dead one, so each router gives it
// only so many tokens to replay at a time.
constexpr int64_t kMaxReplayTokens = 8192;
// For the sake of a cached prefix, a call may go to a replica whose load is up to
// kLoadFactor * (the least load) + kLoadSlack sequences.
constexpr double kLoadFactor = 1.25;
constexpr double kLoadSlack = 6;
// About this many placements for each replica count as recent.
constexpr double kRememberedPlacements = 16;

double EffectiveLoad(const Replica* replica) {
  return static_cast<double>(replica->load()) + replica->recent_placements;
}

// A cache evicts the end of a prefix first, so the cached marks come first and can be bisected.
int CachedMarks(const Replica& replica, std::span<const uint64_t> marks) {
  const auto cached = [&](uint64_t mark) { return replica.marks.contains(mark); };
  return static_cast<int>(std::ranges::partition_point(marks, cached) - marks.begin());
}

absl::Status CheckUsable(const Replica& replica, const Demand& demand) {
  const bool has_weights =
      demand.weights.empty() ? replica.lag.empty() : demand.weights == replica.info->weights_hash();
  if (!has_weights) return absl::UnavailableError("no worker with the request's weights is ready");
  if (!demand.adapter.empty() && !replica.adapters.contains(demand.adapter)) {
    return absl::UnavailableError("no worker with the request's adapter is ready");
  }
  if (!demand.required_fingerprint.empty() && demand.required_fingerprint != replica.fingerprint) {
    return absl::FailedPreconditionError(
        absl::StrCat("fingerprint is that of no ready replica; one has ", replica.fingerprint));
  }
  return demand.check_fit(*replica.info);
}

bool MustWait(const Replica* replica, const Demand& demand) {
  const bool replays_full = demand.replay_tokens > 0 && replica->replay_tokens > 0 &&
                            replica->replay_tokens + demand.replay_tokens > kMaxReplayTokens;
  const bool taken = replica->suspects > 0 && replica->suspect_group != demand.suspect_group;
  return taken || replays_full;
}

Replica* BestReplica(const std::vector<Replica*>& fit, const Demand& demand) {
  Replica* best = std::ranges::min(fit, {}, EffectiveLoad);
  if (demand.suspect_group != 0) {
    // A group stays together, so that it takes one replica from the others and not all.
    const auto has_group = [](const Replica* replica) { return replica->suspects > 0; };
    const auto found = std::ranges::find_if(fit, has_group);
    return found != fit.end() ? *found : best;
  }
  const double max_load = kLoadFactor * EffectiveLoad(best) + kLoadSlack;
  // Tuples compare in order: not overloaded, then the longest prefix, then the least load.
  const auto cost = [&](const Replica* replica) {
    return std::tuple(EffectiveLoad(replica) > max_load, -CachedMarks(*replica, demand.marks),
                      EffectiveLoad(replica));
  };
  return std::ranges::min(fit, {}, cost);
}

}  // namespace

PlacementResult ChooseReplica(std::list<Replica>& replicas, const Demand& demand) {
  std::vector<Replica*> fit;
  absl::Status refusal = absl::UnavailableError("no worker is ready");
  for (Replica& replica : replicas) {
    if (!replica.ready() || (demand.avoid_leaving && replica.leaving())) continue;
    const absl::Status usable = CheckUsable(replica, demand);
    if (usable.ok()) fit.push_back(&replica);
    // Of several refusals, one that blames the request tells its client the most.
    if (!usable.ok() && !absl::IsInvalidArgument(refusal)) refusal = usable;
  }
  if (fit.empty()) return {.refusal = refusal};

  // Narrows the choice to the wanted replicas, if there are any.
  const auto prefer = [&](auto wanted) {
    if (std::ranges::any_of(fit, wanted)) std::erase_if(fit, std::not_fn(wanted));
  };
  prefer([&](const Replica* one) { return one->fingerprint == demand.preferred_fingerprint; });
  prefer([](const Replica* one) { return !one->leaving(); });
  if (demand.max_queue > 0) {
    std::erase_if(fit, [&](const Replica* one) { return one->queue() >= demand.max_queue; });
  }
  if (fit.empty()) {
    return {.refusal = absl::ResourceExhaustedError(
                absl::StrCat("the server is overloaded: every replica has a queue of ",
                             demand.max_queue, " requests (see --max-queue)"))};
  }
  std::erase_if(fit, [&](const Replica* one) { return MustWait(one, demand); });
  return {.replica = fit.empty() ? nullptr : BestReplica(fit, demand)};
}

void CountPlacement(std::list<Replica>& replicas, Replica& chosen) {
  const double decay = 1 - 1 / (kRememberedPlacements * static_cast<double>(replicas.size()));
  for (Replica& replica : replicas) replica.recent_placements *= decay;
  chosen.recent_placements += 1;
}

}  // namespace tandem
