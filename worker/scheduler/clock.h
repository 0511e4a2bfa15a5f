#pragma once

#include <chrono>
#include <functional>

namespace tandem {

using TimePoint = std::chrono::steady_clock::time_point;
using Seconds = std::chrono::duration<double>;

// All that the scheduler knows of time, so that a test can set it.
using SchedulerClock = std::function<TimePoint()>;

}  // namespace tandem
