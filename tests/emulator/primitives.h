#pragma once

// kernels/cuda/primitives.h for the host compiler. Memory is touched here, in the kernels' own
// translation units, so that a sanitizer sees it.

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "tests/emulator/machine.h"

#define TANDEM_KERNEL(max_threads) void
#define TANDEM_SHARING_KERNEL(max_threads, blocks) void
#define TANDEM_DEVICE inline
#define TANDEM_UNROLL
#define TANDEM_KEEP_LOOP
#define TANDEM_IN_PLACE const

namespace tandem::cuda {

template <class Params>
const void* KernelAddress(void (*kernel)(Params)) {
  const auto* address = reinterpret_cast<const void*>(kernel);
  emulator::RegisterKernel(
      address,
      [](const void* function, const void* params) {
        reinterpret_cast<void (*)(Params)>(const_cast<void*>(function))(
            *static_cast<const Params*>(params));
      },
      sizeof(Params));
  return address;
}

inline int ThreadIndex() { return emulator::running.index; }
inline int BlockThreads() { return emulator::running.block_threads; }
inline int BlockX() { return emulator::running.block[0]; }
inline int BlockY() { return emulator::running.block[1]; }
inline int BlockZ() { return emulator::running.block[2]; }
inline int GridX() { return emulator::running.grid_x; }

template <class T>
T* Shared() {
  return reinterpret_cast<T*>(emulator::running.shared);
}

inline void SyncBlock() { emulator::Meet(emulator::Meeting::kBlock); }
inline void SyncWarp() { emulator::Meet(emulator::Meeting::kWarp); }

inline uint32_t ShuffleWord(uint32_t value, int lane) {
  emulator::Operands operands = {.a = {value, static_cast<uint32_t>(lane)}};
  emulator::Meet(emulator::Meeting::kShuffle, &operands);
  return operands.result[0];
}

inline uint32_t Ballot(bool vote) {
  emulator::Operands operands = {.a = {vote ? 1U : 0U}};
  emulator::Meet(emulator::Meeting::kBallot, &operands);
  return operands.result[0];
}

inline int CountBits(uint32_t bits) { return std::popcount(bits); }

inline int AtomicAdd(int* sum, int addend) { return (*sum += addend) - addend; }

inline void Fence() {}
inline void LetLaterKernelsStart() {}
inline void AwaitEarlierKernels() { emulator::AwaitEarlierKernels(); }

inline void Mma(Floats& c, const Words& a, uint32_t b0, uint32_t b1) {
  emulator::Operands operands = {.a = {a.at[0], a.at[1], a.at[2], a.at[3]}, .b = {b0, b1}};
  std::memcpy(operands.result, &c, sizeof(c));
  emulator::Meet(emulator::Meeting::kMma, &operands);
  std::memcpy(&c, operands.result, sizeof(c));
}

inline Words LoadMatricesAs(emulator::Meeting meeting, const void* row) {
  emulator::CheckSharedRow(row);
  emulator::Operands operands;
  std::memcpy(operands.a, row, sizeof(operands.a));
  emulator::Meet(meeting, &operands);
  return std::bit_cast<Words>(operands.result);
}

inline Words LoadMatrices(const void* row) {
  return LoadMatricesAs(emulator::Meeting::kMatrices, row);
}

inline Words LoadMatricesTransposed(const void* row) {
  return LoadMatricesAs(emulator::Meeting::kMatricesTransposed, row);
}

inline void CopyAsync(void* to, const void* from, bool valid) {
  const Words values = valid ? *static_cast<const Words*>(from) : Words{};
  emulator::StartCopy(to, &values);
}

inline void CommitCopies() { emulator::CommitCopies(); }

template <int kPending>
void WaitForCopies() {
  emulator::WaitForCopies(kPending);
}

// It reads both ends, so that a stray range is caught.
inline void PrefetchToL2(const void* from, int bytes) {
  const auto* range = static_cast<const volatile char*>(from);
  if (bytes > 0) static_cast<void>(range[0] + range[bytes - 1]);
}

inline uint32_t PickBytes(uint32_t low, uint32_t high, uint32_t choices) {
  if ((choices & 0x8888) != 0) emulator::Fault("a choice of a byte asks for its sign");
  const uint64_t both = uint64_t{high} << 32 | low;
  const auto pick = [&](int i) { return (both >> (choices >> 4 * i & 7) * 8 & 255) << 8 * i; };
  return pick(0) | pick(1) | pick(2) | pick(3);
}

inline uint32_t BitsOf(float value) { return std::bit_cast<uint32_t>(value); }
inline float FloatOf(uint32_t bits) { return std::bit_cast<float>(bits); }

inline uint32_t PackBFloat16(float first, float second) {
  const auto round = [](float value) -> uint32_t {
    const uint32_t bits = BitsOf(value);
    return std::isnan(value) ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  };
  return round(second) << 16 | round(first);
}

inline float WidenFloat16(uint16_t bits) { return std::bit_cast<_Float16>(bits); }

inline Pair WidenFloat8Pair(uint16_t codes) {
  const auto widen = [](int code) {
    return FloatOf((code & 0x80U) << 24 | (code & 0x7F) << 20) * 0x1p120F;
  };
  return {widen(codes), widen(codes >> 8)};
}

inline float Exp2(float x) { return x < -126 ? 0 : std::exp2(x); }
inline float Reciprocal(float x) { return std::abs(x) > 0x1p126F ? std::copysign(0.0F, x) : 1 / x; }

}  // namespace tandem::cuda
