#include "worker/versions/adapter_store.h"

#include <chrono>
#include <utility>

#include "absl/status/status_macros.h"

namespace tandem {

absl::StatusOr<std::string> AdapterStore::LoadForGood(const std::filesystem::path& folder) {
  ASSIGN_OR_RETURN(const LoraAdapter adapter, LoraAdapter::Read(folder));
  ASSIGN_OR_RETURN(SharedAdapter loaded, Load(adapter));
  for_good_[adapter.hash] = std::move(loaded);
  return adapter.hash;
}

void AdapterStore::Want(Versions wanted) {
  wanted_ = std::move(wanted);
  std::erase_if(entries_, [&](const auto& entry) { return !wanted_.contains(entry.first); });
  all_loaded_ = false;
}

bool AdapterStore::Poll(const std::function<void()>& wake,
                        absl::FunctionRef<void()> finish_passes) {
  const bool was_reading = files_.valid();
  if (was_reading) {
    if (files_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return false;
    finish_passes();
    FinishReading();
  }
  if (all_loaded_) return was_reading;
  all_loaded_ = true;
  for (const auto& [id, version] : wanted_) {
    const auto entry = entries_.find(id);
    if (entry == entries_.end() || entry->second.attempt.ShouldRepeat(version)) {
      all_loaded_ = false;
      StartReading(version, wake);
      break;
    }
    all_loaded_ &= entry->second.attempt.ok();
  }
  return was_reading;
}

SharedAdapter AdapterStore::Find(const std::string& hash) const {
  if (const auto found = for_good_.find(hash); found != for_good_.end()) return found->second;
  for (const auto& [id, entry] : entries_) {
    if (entry.adapter && entry.attempt.result().version().hash() == hash) return entry.adapter;
  }
  return nullptr;
}

void AdapterStore::AddResults(v1::Holdings& holdings) const {
  for (const auto& [id, entry] : entries_) *holdings.add_adapters() = entry.attempt.result();
}

absl::StatusOr<AdapterStore::Files> AdapterStore::Read(const v1::ModelVersion& version) const {
  ASSIGN_OR_RETURN(const UpdatesFolder::Found found, updates_.Find(version.path()));
  ASSIGN_OR_RETURN(LoraAdapter adapter, LoraAdapter::Read(found.folder));
  // A link may have been made meanwhile.
  RETURN_IF_ERROR(updates_.Find(found.relative).status());
  RETURN_IF_ERROR(CheckHashIsWanted(version, adapter.hash));
  return Files{std::move(adapter), found.relative};
}

void AdapterStore::StartReading(const v1::ModelVersion& version,
                                const std::function<void()>& wake) {
  being_read_ = version;
  std::promise<absl::StatusOr<Files>> promise;
  files_ = promise.get_future();
  reader_ = std::jthread([this, version, wake, promise = std::move(promise)]() mutable {
    promise.set_value(Read(version));
    wake();
  });
}

void AdapterStore::FinishReading() {
  const absl::StatusOr<Files> files = files_.get();
  reader_.join();  // Its promise keeps a share of the result.
  if (!wanted_.contains(being_read_.id())) return;
  SharedAdapter adapter;
  const auto load = [&]() -> absl::StatusOr<v1::ModelVersion> {
    RETURN_IF_ERROR(files.status());
    ASSIGN_OR_RETURN(adapter, Load(files->adapter));
    v1::ModelVersion loaded = being_read_;
    loaded.set_path(files->path);
    loaded.set_hash(files->adapter.hash);
    return loaded;
  };
  LoadAttempt attempt(being_read_, load());
  entries_.insert_or_assign(being_read_.id(), Entry{std::move(attempt), std::move(adapter)});
}

absl::StatusOr<SharedAdapter> AdapterStore::Load(const LoraAdapter& adapter) {
  if (SharedAdapter known = Find(adapter.hash)) return known;
  ASSIGN_OR_RETURN(const AdapterId id, engine_.LoadAdapter(adapter));
  const auto unload = [&engine = engine_](const AdapterId* loaded) {
    const std::unique_ptr<const AdapterId> owned(loaded);
    // This fails only if the group has ended, and then the process ends too.
    engine.UnloadAdapter(*owned).IgnoreError();
  };
  return SharedAdapter(new AdapterId(id), unload);
}

}  // namespace tandem
