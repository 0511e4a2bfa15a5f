#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <functional>

#include "kernels/ops/hyper_connections.h"
#include "kernels/ops/latent_attention.h"
#include "tests/kernels/harness.h"

namespace tandem {
namespace {

struct MixingCase {
  int streams;
  int width;
  int parts;
  int iterations;
  bool exit = false;  // Only the collapse.
};

// The collapsed rows, then the routes and the new streams.
Values Mix(Device device, const MixingCase& sizes, int rows, int chunk) {
  const int n = sizes.streams;
  const int logits = sizes.exit ? n : n * (n + 2);
  const Values scale = sizes.exit ? Values{0.75} : Values{0.75, -1.25, 2};
  // The epsilons are large enough for a misplaced one to show.
  const StreamMixing mixing = {.streams = n,
                               .iterations = sizes.iterations,
                               .epsilon = 0.01,
                               .norm_epsilon = 0.5,
                               .base = device.Put(RandomValues(logits, 1), logits),
                               .scale = device.Put(scale, scale.size())};
  const auto random = [&](int columns, int seed) {
    return device.Put(RandomValues(rows * columns, seed, 2), columns);
  };
  const Tensor streams = random(n * sizes.width, 2);
  const Tensor products = random(sizes.parts * logits, 3);
  const Tensor y = random(sizes.width, 4);
  const Tensor routes = device.Poisoned(rows, n + n * n);
  const Tensor out = device.Poisoned(rows, sizes.width);
  for (int first = 0; first < rows; first += chunk) {
    const auto part = [&](Tensor all) { return all.Rows(first, std::min(chunk, rows - first)); };
    device->hyper().Collapse(mixing, part(streams), part(products),
                             sizes.exit ? Tensor() : part(routes), part(out));
    if (!sizes.exit) device->hyper().Expand(part(y), part(routes), part(streams));
  }
  Values results = device.Read(out);
  if (sizes.exit) return results;
  for (const Tensor tensor : {routes, streams}) {
    std::ranges::copy(device.Read(tensor), std::back_inserter(results));
  }
  return results;
}

TEST_P(BackendTest, HyperConnections) {
  const int rows = slow() ? 3 : 13;
  for (const MixingCase sizes : {MixingCase{4, 64, 1, 20},
                                 {4, 1100, 32, 3},
                                 {3, 37, 2, 1},
                                 {2, 5, 5, 2},
                                 {1, 1, 1, 2},
                                 {3, 50, 4, 1, true}}) {
    SCOPED_TRACE(sizes.width);
    const Values whole = Mix(Tested(), sizes, rows, rows);
    ASSERT_TRUE(Near(whole, Mix(Plain(), sizes, rows, rows), 2e-5));
    for (const int chunk : {1, 2}) ASSERT_EQ(Mix(Tested(chunk), sizes, rows, chunk), whole);
  }
}

using RingReader = std::function<void(Tensor rows, const Ring& ring, Tensor out)>;

// Takes two sequences through `length` positions, `chunk` rows of the first and one more of the
// second in each pass, and returns what `read` gave for each position. Every range also has `held`
// rows of other values. The rings start as NaNs, between others that must stay so.
Values RunOverRings(Device& device, Ring ring, int outputs, int length, int chunk, int held,
                    const RingReader& read) {
  constexpr std::array kSlots = {2, 0};
  const size_t bytes = device->hyper().BytesPerSlot(ring);
  const size_t stride = (2 * bytes + 4095) / 4096 * 4096;
  const Tensor slots =
      device.Put(Values(3 * stride / sizeof(float), std::bit_cast<float>(kNanInBothHalves)), 1);
  ring.slots = {reinterpret_cast<std::byte*>(slots.data) + bytes, stride};
  const std::vector<int32_t> pages((length + held) / kPageTokens + 1, 0);
  // Thirds, so that bfloat16 has to round them.
  Values values = RandomValues((2 * length + held) * ring.width, 5, 3);
  for (float& value : values) value /= 3;
  const Tensor all = device.Put(values, ring.width);

  Values results(2 * length * outputs);
  for (std::array positions = {0, 0}; positions[0] < length;) {
    std::vector<RowRange> ranges;
    std::vector<int> sources;
    for (const int s : {1, 0}) {
      const int kept = std::min(chunk + s, length - positions[s]);
      if (kept == 0) continue;
      ranges.push_back(
          {static_cast<int>(sources.size()), kept + held, positions[s], pages, kSlots[s], held});
      for (int i = 0; i < kept; ++i) sources.push_back(s * length + positions[s]++);
      for (int i = 0; i < held; ++i) sources.push_back(2 * length + i);
    }
    const Tensor rows = device.Poisoned(sources.size(), ring.width);
    const Tensor out = device.Poisoned(sources.size(), outputs);
    device->GatherRows(all, sources, rows);
    device->BeginPass(ranges);
    read(rows, ring, out);
    device->hyper().Remember(rows, ring);
    device->EndPass();
    const Values given = device.Read(out);
    for (int row = 0; row < out.rows; ++row) {
      if (sources[row] >= 2 * length) continue;
      std::copy_n(&given[row * outputs], outputs, &results[sources[row] * outputs]);
    }
  }

  const Values after = device.Read(slots);
  int strays = 0;
  for (size_t at = 0; at < after.size() * sizeof(float); at += sizeof(float)) {
    const bool in_a_ring = at / stride != 1 && at % stride / bytes == 1;
    strays += !in_a_ring && std::bit_cast<uint32_t>(after[at / sizeof(float)]) != kNanInBothHalves;
  }
  EXPECT_EQ(strays, 0);
  return results;
}

Values PoolInChunks(Device device, int ratio, bool overlap, int width, int chunk, int held) {
  const int gates = overlap ? 2 * width : width;
  const Pooling pooling = {ratio, overlap, device.Put(RandomValues(ratio * gates, 1), gates)};
  const Ring ring = {.span = pooling.span(), .width = 2 * gates, .exact = true};
  return RunOverRings(device, ring, width, 2 * ring.span + 3, chunk, held,
                      [&](Tensor rows, const Ring& placed, Tensor out) {
                        device->hyper().Pool(pooling, rows, placed, out);
                      });
}

TEST_P(BackendTest, Pooling) {
  for (const auto& [ratio, overlap, width] :
       {std::tuple{4, true, 37}, {3, true, 150}, {1, false, 1}, {slow() ? 9 : 128, false, 20}}) {
    SCOPED_TRACE(ratio);
    const Values whole = PoolInChunks(Tested(), ratio, overlap, width, 1000, 0);
    ASSERT_TRUE(Near(whole, PoolInChunks(Plain(), ratio, overlap, width, 1000, 0), 1e-5));
    for (const auto& [chunk, held] : {std::pair{1, 0}, {3, 2}, {10, 11}}) {
      ASSERT_EQ(PoolInChunks(Tested(1 + chunk % 2), ratio, overlap, width, chunk, held), whole);
    }
  }
}

// Each row attends to its window, with its own key as the query.
Values WindowInChunks(Device device, int span, int width, int chunk, int held) {
  return RunOverRings(
      device, {.span = span, .width = width}, width, 2 * span + 3, chunk, held,
      [&](Tensor rows, const Ring& ring, Tensor out) {
        auto* list = reinterpret_cast<const void**>(device.Poisoned(rows.rows, 2 * span).data);
        device->hyper().ListWindow(rows, ring, device.Poisoned(rows.rows, width), list);
        device->latent().Attend({.queries = Heads::Of(rows),
                                 .scale = 1.0F / width,
                                 .cache = {.width = width, .ratio = 0},
                                 .listed = {list, span},
                                 .out = Heads::Of(out)});
      });
}

TEST_P(BackendTest, SlidingWindow) {
  // A bfloat16 key is off by up to 2^-9 of its size, and so are a query and a weight.
  const float tolerance = precision() == Precision::kFloat32 ? 1e-4 : 1e-2;
  for (const auto& [span, width] : {std::pair{1, 8}, {5, 24}, {slow() ? 7 : 128, 136}}) {
    SCOPED_TRACE(span);
    const Values whole = WindowInChunks(Tested(), span, width, 1000, 0);
    ASSERT_TRUE(Near(whole, WindowInChunks(Plain(), span, width, 1000, 0), tolerance));
    for (const auto& [chunk, held] : {std::pair{1, 0}, {6, 3}}) {
      ASSERT_EQ(WindowInChunks(Tested(1 + chunk % 2), span, width, chunk, held), whole) << chunk;
    }
  }
}

// As a draft's block follows `known` positions, with each row's own key as its query.
Values AttendInBlock(Device device, int span, int block, int known) {
  constexpr int kWidth = 24;
  Ring ring = {.span = span, .width = kWidth, .block = block};
  const size_t bytes = device->hyper().BytesPerSlot(ring);
  const Values nans(bytes / sizeof(float), std::bit_cast<float>(kNanInBothHalves));
  ring.slots = {reinterpret_cast<std::byte*>(device.Put(nans, 1).data), bytes};
  const std::vector<int32_t> pages((known + block) / kPageTokens + 1, 0);
  const RowRange prompt = {0, known, 0, pages};
  device->BeginPass({&prompt, 1});
  device->hyper().Remember(device.Put(RandomValues(known * kWidth, 1), kWidth), ring);
  device->EndPass();

  const Tensor rows = device.Put(RandomValues(block * kWidth, 2), kWidth);
  const Tensor out = device.Poisoned(block, kWidth);
  auto* list = reinterpret_cast<const void**>(device.Poisoned(block, 2 * ring.listed()).data);
  const RowRange draft = {0, block, known, pages, 0, block};
  device->BeginPass({&draft, 1});
  device->hyper().ListWindow(rows, ring, device.Poisoned(block, kWidth), list);
  device->latent().Attend({.queries = Heads::Of(rows),
                           .scale = 1.0F / kWidth,
                           .cache = {.width = kWidth, .ratio = 0},
                           .listed = {list, ring.listed()},
                           .out = Heads::Of(out)});
  device->EndPass();
  return device.Read(out);
}

TEST_P(BackendTest, WindowThatSeesItsWholeBlock) {
  const float tolerance = precision() == Precision::kFloat32 ? 1e-4 : 1e-2;
  for (const auto& [span, block, known] : {std::tuple{5, 3, 2}, {5, 3, 5}, {5, 7, 13}, {1, 1, 4}}) {
    EXPECT_TRUE(Near(AttendInBlock(Tested(), span, block, known),
                     AttendInBlock(Plain(), span, block, known), tolerance))
        << known;
  }
}

}  // namespace
}  // namespace tandem
