#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <future>
#include <map>
#include <string>
#include <thread>

#include "engine/adapters/lora_adapter.h"
#include "engine/engine.h"
#include "worker/scheduler/served_versions.h"
#include "worker/versions/load_attempt.h"
#include "worker/versions/updates_folder.h"

namespace tandem {

// Keeps the wanted adapters in an engine. Their files are read on another thread, one adapter at a
// time, so that passes go on meanwhile. For the scheduler's thread.
class AdapterStore {
 public:
  using Versions = std::map<uint64_t, v1::ModelVersion>;  // By id.

  // Both must outlive it.
  AdapterStore(Engine& engine, const UpdatesFolder& updates) : engine_(engine), updates_(updates) {}

  // Loads an adapter at once and for good, from any folder. Returns its hash.
  absl::StatusOr<std::string> LoadForGood(const std::filesystem::path& folder);

  // All others are let go, though sequences keep their own.
  void Want(Versions wanted);
  // Takes the next step towards that, and returns whether a load has ended. `wake` is called from
  // another thread when there is more to do, and `finish_passes` before the engine loads one.
  bool Poll(const std::function<void()>& wake, absl::FunctionRef<void()> finish_passes);

  // Null if it is not loaded.
  SharedAdapter Find(const std::string& hash) const;
  void AddResults(v1::Holdings& holdings) const;

 private:
  struct Files {
    LoraAdapter adapter;
    std::string path;  // From --updates-dir.
  };

  struct Entry {
    LoadAttempt attempt;
    SharedAdapter adapter;  // Null if that failed.
  };

  absl::StatusOr<Files> Read(const v1::ModelVersion& version) const;
  void StartReading(const v1::ModelVersion& version, const std::function<void()>& wake);
  void FinishReading();
  // Adapters of one hash are loaded once.
  absl::StatusOr<SharedAdapter> Load(const LoraAdapter& adapter);

  Engine& engine_;
  const UpdatesFolder& updates_;
  std::map<std::string, SharedAdapter> for_good_;  // By hash.
  Versions wanted_;
  std::map<uint64_t, Entry> entries_;  // Those of `wanted_` that have been tried.
  bool all_loaded_ = true;             // It saves looking through them at each step.

  v1::ModelVersion being_read_;
  std::future<absl::StatusOr<Files>> files_;  // Valid while one is being read.
  std::jthread reader_;
};

}  // namespace tandem
