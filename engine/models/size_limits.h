#pragma once

namespace tandem {

// Far above any released model's. They keep the products of a config's sizes within an int.
inline constexpr int kMaxLayers = 4096;
inline constexpr int kMaxHeads = 1024;

}  // namespace tandem
