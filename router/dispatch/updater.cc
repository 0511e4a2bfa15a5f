#include "router/dispatch/updater.h"

#include <algorithm>
#include <optional>
#include <random>
#include <variant>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "proto/load_result.h"
#include "proto/runtime/paths.h"
#include "router/text/invalid.h"

namespace tandem {
namespace {

constexpr size_t kMaxVersionNameBytes = 256;
constexpr size_t kMaxUpdatePathBytes = 4096;
constexpr int kCatalogAttempts = 5;

// These texts go into replies and logs.
absl::Status CheckUpdateText(std::string_view field, const std::string& text, size_t max_bytes) {
  if (text.empty()) return Invalid(field, " is empty");
  if (text.size() > max_bytes) {
    return Invalid(field, " has ", text.size(), " bytes; the limit is ", max_bytes);
  }
  if (std::ranges::any_of(text, absl::ascii_iscntrl)) {
    return Invalid(field, " has a control character, such as a line break");
  }
  return absl::OkStatus();
}

absl::Status CheckReplicasTakeUpdates(const Versions& versions) {
  bool any = false;
  for (const Replica& replica : versions.replicas()) {
    any |= replica.takes_updates();
    if (!replica.takes_new_work() || replica.takes_updates()) continue;
    return absl::FailedPreconditionError(
        absl::StrCat("the worker at ", replica.address, " was started without --updates-dir"));
  }
  return any ? absl::OkStatus() : absl::UnavailableError("no worker is ready; nothing has changed");
}

// True also if none is ready: a replica gets the catalog when it comes back.
bool AllReplicas(const Versions& versions, absl::FunctionRef<bool(const Replica&)> condition) {
  return std::ranges::all_of(versions.replicas(), [&](const Replica& replica) {
    return !replica.takes_updates() || condition(replica);
  });
}

absl::Status CheckMayLoad(const v1::LoadAdapterRequest& request, const Versions& versions) {
  const std::string& name = request.name();
  if (name == versions.model_name()) {
    return Invalid("name is \"", name, "\", which is the model's own");
  }
  if (versions.adapters().contains(name)) {
    if (request.replace()) return absl::OkStatus();
    return Invalid("name is \"", name, "\", which is taken; unload that adapter first, or set ",
                   "replace (load_inplace over HTTP)");
  }
  const auto is_update = [](const auto& entry) { return entry.second->id() != 0; };
  if (std::ranges::count_if(versions.adapters(), is_update) < Updater::kMaxAdapters) {
    return absl::OkStatus();
  }
  return absl::FailedPreconditionError(
      absl::StrCat(Updater::kMaxAdapters, " adapters are loaded, which is the limit; unload one"));
}

absl::Status CheckNoUpdateRuns(const Versions& versions) {
  if (!versions.catalog().has_next_weights()) return absl::OkStatus();
  return absl::AbortedError("another update of the weights is under way; send this one after it");
}

}  // namespace

absl::StatusOr<v1::UpdateResponse> Updater::Apply(const UpdateRequest& request) {
  RETURN_IF_ERROR(dispatcher_.EditVersions(CheckReplicasTakeUpdates));
  ASSIGN_OR_RETURN(const std::string hash,
                   std::visit([this](const auto& kind) { return Run(kind); }, request));
  v1::UpdateResponse response;
  response.set_hash(hash);
  return response;
}

// The name is published only once every replica has the adapter.
absl::StatusOr<std::string> Updater::Run(const v1::LoadAdapterRequest& request) {
  RETURN_IF_ERROR(CheckUpdateText("name", request.name(), kMaxVersionNameBytes));
  ASSIGN_OR_RETURN(const v1::ModelVersion tried, NewVersion(request.path()));
  RETURN_IF_ERROR(dispatcher_.EditVersions([&](Versions& versions) -> absl::Status {
    RETURN_IF_ERROR(CheckMayLoad(request, versions));
    versions.TryAdapter(tried);
    return absl::OkStatus();
  }));
  const absl::Cleanup end_trial = [&] { dispatcher_.EndTrial(tried.id()); };
  ASSIGN_OR_RETURN(const v1::ModelVersion loaded, AwaitTrial(tried.id()));

  const auto add = [&](const Versions& versions, v1::Catalog& catalog) {
    (*catalog.mutable_adapters())[request.name()] = loaded;
    return CheckMayLoad(request, versions);
  };
  const auto is_listed = [&](const Versions& versions) {
    const auto found = versions.adapters().find(request.name());
    return found != versions.adapters().end() && found->second->id() == loaded.id();
  };
  RETURN_IF_ERROR(ChangeCatalog(add, is_listed));
  LOG(INFO) << "loaded the adapter " << request.name() << ", with the hash " << loaded.hash();
  return loaded.hash();
}

absl::StatusOr<std::string> Updater::Run(const v1::UnloadAdapterRequest& request) {
  const std::string& name = request.name();
  RETURN_IF_ERROR(CheckUpdateText("name", name, kMaxVersionNameBytes));
  const auto is_gone = [&](const Versions& versions) {
    return !versions.adapters().contains(name);
  };
  const auto remove = [&](const Versions& versions, v1::Catalog& catalog) {
    if (is_gone(versions)) {
      return absl::NotFoundError(absl::StrCat("name is \"", name, "\"; no adapter has that name"));
    }
    catalog.mutable_adapters()->erase(name);
    if (versions.IsStartAdapter(name)) (*catalog.mutable_adapters())[name] = v1::ModelVersion();
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(ChangeCatalog(remove, is_gone));
  LOG(INFO) << "unloaded the adapter " << name;
  return "";
}

// What the headers show to be wrong is refused before any request is held up.
absl::StatusOr<std::string> Updater::Run(const v1::UpdateWeightsRequest& request) {
  const std::string& label = request.weight_version();
  if (!label.empty()) {
    RETURN_IF_ERROR(CheckUpdateText("weight_version", label, kMaxVersionNameBytes));
  }
  ASSIGN_OR_RETURN(const v1::ModelVersion tried, NewVersion(request.path()));
  RETURN_IF_ERROR(dispatcher_.EditVersions([&](Versions& versions) -> absl::Status {
    RETURN_IF_ERROR(CheckNoUpdateRuns(versions));
    versions.TryWeights(tried);
    return absl::OkStatus();
  }));
  absl::StatusOr<v1::ModelVersion> checked = AwaitTrial(tried.id());
  dispatcher_.EndTrial(tried.id());
  ASSIGN_OR_RETURN(v1::ModelVersion next, std::move(checked));
  next.set_id(tried.id() + 1);
  next.set_label(label);

  const auto begin = [&](const Versions& versions, v1::Catalog& catalog) {
    *catalog.mutable_next_weights() = next;
    catalog.set_aborts_requests(request.abort_requests());
    return CheckNoUpdateRuns(versions);
  };
  const auto has_begun = [&](const Versions& versions) {
    const v1::Catalog& catalog = versions.catalog();
    return catalog.next_weights().id() == next.id() || catalog.weights().id() == next.id() ||
           catalog.refused().version().id() == next.id();
  };
  RETURN_IF_ERROR(ChangeCatalog(begin, has_begun));
  absl::StatusOr<std::string> hash = AwaitWeights(next.id());
  RETURN_IF_ERROR(AwaitSettled());
  LOG_IF(INFO, hash.ok()) << "updated the weights to those with the hash " << *hash;
  return hash;
}

absl::StatusOr<std::string> Updater::Run(const v1::PauseRequest& request) {
  if (!v1::PauseMode_IsValid(request.mode())) {
    return Invalid("mode is ", request.mode(), ", which is no PauseMode");
  }
  v1::Catalog::Pause pause = v1::Catalog::PAUSE_ABORT;
  if (request.mode() == v1::PAUSE_MODE_WAIT) pause = v1::Catalog::PAUSE_WAIT;
  if (request.mode() == v1::PAUSE_MODE_KEEP) pause = v1::Catalog::PAUSE_KEEP;
  RETURN_IF_ERROR(SetPause(pause));
  // Routers say that they are busy only for as long as the mode is to wait.
  RETURN_IF_ERROR(dispatcher_.AwaitVersions([](const Versions& versions) {
    return AllReplicas(versions, [](const Replica& replica) { return !replica.holdings.busy(); });
  }));
  return "";
}

absl::StatusOr<std::string> Updater::Run(const v1::ResumeRequest& /*request*/) {
  RETURN_IF_ERROR(SetPause(v1::Catalog::PAUSE_UNSPECIFIED));
  return "";
}

absl::Status Updater::SetPause(v1::Catalog::Pause pause) {
  const auto set = [&](const Versions& /*versions*/, v1::Catalog& catalog) {
    catalog.set_pause(pause);
    return absl::OkStatus();
  };
  return ChangeCatalog(set, [&](const Versions& now) { return now.catalog().pause() == pause; });
}

// The folder need not exist on this machine. Each worker checks the path again, with its own links.
absl::StatusOr<v1::ModelVersion> Updater::NewVersion(const std::string& path) const {
  RETURN_IF_ERROR(CheckUpdateText("path", path, kMaxUpdatePathBytes));
  const auto resolve = [](const std::filesystem::path& given) {
    std::error_code error;  // It leaves an empty path, which lies nowhere.
    return std::filesystem::weakly_canonical(std::filesystem::absolute(given, error), error);
  };
  const std::optional<std::filesystem::path> relative = PathWithin(resolve(folder_), resolve(path));
  if (!relative) {
    return absl::PermissionDeniedError(absl::StrCat("path is ", path,
                                                    "; updates may read only from ",
                                                    folder_.string(), " (see --updates-dir)"));
  }
  v1::ModelVersion version;
  std::random_device random;
  version.set_id(std::uniform_int_distribution<uint64_t>(1, UINT64_MAX - 1)(random));
  version.set_path(relative->string());
  return version;
}

absl::StatusOr<v1::ModelVersion> Updater::AwaitTrial(uint64_t id) {
  std::vector<std::pair<std::string, v1::LoadResult>> results;  // With each replica's address.
  RETURN_IF_ERROR(dispatcher_.AwaitVersions([&](const Versions& versions) {
    results.clear();
    return AllReplicas(versions, [&](const Replica& replica) {
      const v1::LoadResult* result = replica.FindResult(id);
      if (result != nullptr) results.emplace_back(replica.address, *result);
      return result != nullptr;
    });
  }));
  if (results.empty()) return absl::UnavailableError("every worker was lost; nothing has changed");
  const v1::LoadResult& first = results[0].second;
  for (const auto& [address, result] : results) {
    RETURN_IF_ERROR(StatusOfLoad(result)).SetAppend() << " (on the worker at " << address << ")";
    if (result.version().hash() == first.version().hash()) continue;
    return absl::AbortedError(absl::StrCat("the workers at ", results[0].first, " and ", address,
                                           " read different files; nothing has changed"));
  }
  return first.version();
}

absl::StatusOr<std::string> Updater::AwaitWeights(uint64_t id) {
  absl::Status lag;
  RETURN_IF_ERROR(dispatcher_.AwaitVersions([&](const Versions& versions) {
    const v1::Catalog& catalog = versions.catalog();
    lag = absl::OkStatus();
    return AllReplicas(versions, [&](const Replica& replica) {
      if (catalog.next_weights().id() == id) return false;
      if (catalog.weights().id() != id || replica.lag.empty()) return true;
      lag =
          absl::InternalError(absl::StrCat("the new weights are served, but not by the worker at ",
                                           replica.address, ": ", replica.lag));
      const v1::LoadResult* result = replica.FindResult(id);
      return result != nullptr && result->code() != 0;
    });
  }));
  RETURN_IF_ERROR(lag);

  std::string hash;
  RETURN_IF_ERROR(dispatcher_.EditVersions([&](Versions& versions) {
    v1::Catalog catalog = versions.catalog();
    hash = catalog.weights().hash();
    if (catalog.weights().id() == id) return absl::OkStatus();
    if (catalog.refused().version().id() == id) return StatusOfLoad(catalog.refused());
    if (catalog.next_weights().id() != id) {
      return absl::AbortedError("another router's change has overtaken this update; send it again");
    }
    // It may be the update that kills them, and it would do so again after each restart.
    catalog.clear_next_weights();
    catalog.clear_aborts_requests();
    versions.Publish(std::move(catalog));
    return absl::UnavailableError("every worker was lost during the update; the old weights stay");
  }));
  return hash;
}

absl::Status Updater::ChangeCatalog(
    absl::FunctionRef<absl::Status(const Versions&, v1::Catalog&)> edit,
    absl::FunctionRef<bool(const Versions&)> holds) {
  for (int attempt = 0; attempt < kCatalogAttempts; ++attempt) {
    RETURN_IF_ERROR(dispatcher_.EditVersions([&](Versions& versions) -> absl::Status {
      v1::Catalog catalog = versions.catalog();
      RETURN_IF_ERROR(edit(versions, catalog));
      versions.Publish(std::move(catalog));
      return absl::OkStatus();
    }));
    RETURN_IF_ERROR(AwaitSettled());
    bool held = false;
    RETURN_IF_ERROR(dispatcher_.AwaitVersions([&](const Versions& versions) {
      held = holds(versions);
      return true;
    }));
    if (held) return absl::OkStatus();
  }
  return absl::AbortedError("other changes keep undoing this one; send it again");
}

absl::Status Updater::AwaitSettled() {
  std::optional<uint64_t> revision;
  return dispatcher_.AwaitVersions([&](const Versions& versions) {
    if (!revision) revision = versions.catalog().revision();
    return AllReplicas(versions, [&](const Replica& replica) {
      return replica.holdings.settled_revision() >= *revision;
    });
  });
}

}  // namespace tandem
