#pragma once

#include <chrono>
#include <functional>

namespace tandem {

using DispatchTime = std::chrono::steady_clock::time_point;

// Tells the time, on any thread. Dispatch reads no other clock, so a test can move time at will.
using DispatchClock = std::function<DispatchTime()>;

}  // namespace tandem
