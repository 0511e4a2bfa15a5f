#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>

#include "absl/status/statusor.h"
#include "kernels/cuda/commands.h"

namespace tandem::cuda {

// One GPU's work, in order. Commands are recorded, and reach the device at the end of a pass or
// when a result is needed. Nothing runs after a failure. One thread at a time.
class Stream {
 public:
  // The most that is worth staging, or reading back, in one piece.
  static constexpr size_t kPieceBytes = 4 << 20;

  explicit Stream(int device);
  ~Stream();

  int device() const;
  // The first failure. Thread-safe.
  absl::Status status() const;
  void Fail(std::string_view message);

  // Zeroed device memory. Null if there is not enough, which is no failure.
  std::byte* Allocate(size_t bytes);
  void Free(std::byte* memory);

  // Where a copy of `values` will lie on the device, until the pass ends or, outside a pass, until
  // the next Flush. Give a size that varies from step to step a steadier `room`, in values.
  template <class T>
  const T* Stage(std::span<const T> values, size_t room = 0) {
    return reinterpret_cast<const T*>(StageBytes(std::as_bytes(values), room * sizeof(T)));
  }

  template <class Params>
  void Launch(const void* kernel, const LaunchShape& shape, const Params& params) {
    Record({.kernel = kernel, .shape = shape}, params);
  }

  // For a kernel that may start early, if that is allowed. Outside a pass, where weights are
  // written, none does, nor does one that follows anything but a kernel of the same pass.
  template <class Params>
  void LaunchDependent(const void* kernel, const LaunchShape& shape, const Params& params) {
    Record({.kernel = kernel, .shape = shape, .dependent = may_start_early()}, params);
  }
  void AllowDependentLaunches() { allows_dependents_ = true; }

  // If the last command launches this kernel and has yet to be handed over, add_work(params, shape)
  // may give it more to do, and returns whether it has.
  template <class Params, class AddWork>
  bool Amend(const void* kernel, AddWork add_work) {
    if (last_.kernel != kernel) return false;
    Command command = last_;
    Params params;
    std::memcpy(&params, &commands_[commands_.size() - sizeof(params)], sizeof(params));
    if (!add_work(params, command.shape)) return false;
    commands_.resize(commands_.size() - sizeof(command) - sizeof(params));
    Record(command, params);
    return true;
  }

  // `call` gets a copy of `params`. In a pass that is replayed it is called only for the capture.
  template <class Params>
  void Call(LibraryCall call, const Params& params) {
    Record({.call = call}, params);
    ends_in_kernel_ = false;
  }
  // Likewise for a call that only launches kernels, which may be dependent.
  template <class Params>
  void CallKernel(LibraryCall call, const Params& params) {
    Record({.call = call, .dependent = may_start_early()}, params);
  }

  // A pass that may `repeat` is worth a graph.
  void BeginPass(bool repeat);
  void EndPass();
  // Hands the commands so far to the device, unless a pass is open.
  void Flush();
  // Waits for all commands so far.
  absl::Status Synchronize();
  // Copies from the device after all commands so far, and waits.
  absl::Status Read(const void* from, std::span<std::byte> to);
  // A Read of at most kPieceBytes in two halves. FinishRead waits only for what came before the
  // last StartRead, and its result is valid until the next.
  void StartRead(const void* from, size_t bytes);
  absl::StatusOr<const std::byte*> FinishRead();

  // Whether the host is waiting for the device. Thread-safe.
  bool waiting() const;
  // Moves as the device works through commands, and at the end of each wait. A graph is one short
  // step, and shows only the latter. Thread-safe.
  uint64_t progress() const;

  void DisableGraphs() { uses_graphs_ = false; }
  // Waits for the device and destroys all graphs, which must go before what they call into.
  void ForgetGraphs();

 private:
  struct Parts;

  template <class Params>
  void Record(Command command, Params params) {
    static_assert(std::is_trivially_copyable_v<Params> && sizeof(Params) <= kMaxParamsBytes);
    ClearPadding(params);
    command.params_bytes = sizeof(params);
    Append(command, &params);
  }

  bool may_start_early() const { return allows_dependents_ && in_pass_ && ends_in_kernel_; }
  void Append(const Command& command, const void* params);
  const std::byte* StageBytes(std::span<const std::byte> bytes, size_t room);
  void Submit(bool as_graph);

  std::unique_ptr<Parts> parts_;
  std::string commands_;
  Command last_;  // Of commands_, or an empty one.
  bool ends_in_kernel_ = false;
  bool allows_dependents_ = false;
  bool in_pass_ = false;
  bool uses_graphs_ = true;
  bool whole_repeating_pass_ = false;  // What commands_ holds.
};

}  // namespace tandem::cuda
