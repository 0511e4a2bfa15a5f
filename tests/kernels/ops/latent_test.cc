// The operations of latent attention against their plain twins.

#include <algorithm>
#include <bit>
#include <numeric>

#include "kernels/ops/latent_attention.h"
#include "tests/kernels/harness.h"

namespace tandem {
namespace {

TEST_P(BackendTest, LatentRowOperations) {
  for (const int width : {2, 22, 70}) {
    const auto run = [&](Device device) {
      constexpr int kRows = 3;
      constexpr int kHeads = 5;
      const auto random = [&](int rows, int columns, int seed) {
        return device.Put(RandomValues(rows * columns, seed), columns);
      };
      const Heads in = {random(kRows, kHeads * (width + 3), 1), kHeads, 2, width};
      const Heads out = {random(kRows, kHeads * (width + 1), 2), kHeads, 1, width};
      Values results;
      const auto keep = [&] {
        std::ranges::copy(device.Read(out.tensor), std::back_inserter(results));
      };
      LatentOps& ops = device->latent();
      ops.Normalize(in, {}, {}, 0.01, out);
      keep();
      ops.Normalize(out, random(1, width, 3), random(1, width, 4), 0.1, out);
      keep();
      ops.Normalize(out, random(1, width, 5), {}, 0.1, out);
      ops.Rotate(out, random(kRows, width, 6), Pairing::kAdjacent, out);
      keep();
      ops.Rotate(in, random(kRows, width, 7), Pairing::kHalves, out);
      ops.Gate(in, out);
      keep();
      ops.Rotate(in, {}, Pairing::kAdjacent, out);
      keep();
      return results;
    };
    EXPECT_TRUE(Near(run(Tested()), run(Plain()), 1e-5)) << width;
  }
}

// A sequence's entries on scattered pages that start as NaNs. Its last rows are the ones tested.
class Sequence {
 public:
  // `entries` has a row for every position.
  Sequence(Device& device, const Values& entries, int width, int ratio, bool fp8 = false)
      : device_(device),
        length_(entries.size() / width),
        pages_((length_ + kPageTokens - 1) / kPageTokens),
        cache_{{}, width, ratio, fp8} {
    std::iota(pages_.begin(), pages_.end(), 0);
    std::ranges::shuffle(pages_, std::mt19937(1));
    const size_t stride = device->latent().BytesPerPage(cache_) + 64;
    const Tensor pool =
        device.Put(Values(pages_.size() * stride / 4, std::bit_cast<float>(kNanInBothHalves)), 1);
    cache_.pages = {reinterpret_cast<std::byte*>(pool.data) + 64, stride};
    const Tensor stored = device.Put(entries, width);
    InChunks(length_, 512, [&](int first, int count) {
      device->latent().Store(Heads::Of(stored.Rows(first, count)), cache_);
    });
    device.Read(pool);
  }

  const EntryCache& cache() const { return cache_; }

  // Runs the last `rows` rows as passes of `chunk`, each in two ranges if it can be.
  template <class Body>
  void InChunks(int rows, int chunk, Body body) const {
    for (int first = 0; first < rows; first += chunk) {
      const int count = std::min(chunk, rows - first);
      const int position = length_ - rows + first;
      const int split = count / 3;
      const std::vector<RowRange> ranges = {{0, split, position, pages_},
                                            {split, count - split, position + split, pages_}};
      device_->BeginPass(std::span(ranges).subspan(split == 0 ? 1 : 0));
      body(first, count);
      device_->EndPass();
    }
  }

 private:
  Device& device_;
  int length_;
  std::vector<int32_t> pages_;
  EntryCache cache_;
};

TEST_P(BackendTest, LoadsThePreviousPositionsEntry) {
  constexpr int kLength = 35;
  for (const int width : {3, kMaxEntryWidth + 25}) {
    Values entries = RandomValues(kLength * width, 1);
    for (float& value : entries) value = std::round(16 * value);  // Exact in bfloat16.
    Device device = Tested();
    const Sequence sequence(device, entries, width, /*ratio=*/1);
    const Tensor out = device.Put(Values(entries.size(), NAN), width);
    sequence.InChunks(kLength, 13, [&](int first, int count) {
      device->latent().LoadPrevious(sequence.cache(), out.Rows(first, count));
    });
    Values expected(width, 0);
    expected.insert(expected.end(), entries.begin(), entries.end() - width);
    EXPECT_EQ(device.Read(out), expected);
  }
}

TEST_P(BackendTest, SkippedEntriesAreAsIfTheyHadNeverBeenStored) {
  constexpr int kWidth = 24;
  constexpr int kRows = 20;
  const auto run = [&](const Values& entries, int skipped) {
    Device device = Tested();
    const Sequence sequence(device, entries, kWidth, /*ratio=*/1);
    EntryCache cache = sequence.cache();
    cache.skipped = skipped;
    const Tensor queries = device.Put(RandomValues(kRows * kWidth, 2), kWidth);
    const Tensor weights = device.Put(Values(kRows, 1), 1);
    const Selection selection = Selection::In(device.Put(Values(kRows * 7), 7));
    const Tensor out = device.Put(Values(kRows * kWidth), kWidth);
    sequence.InChunks(kRows, kRows, [&](int /*first*/, int /*count*/) {
      device->latent().Select(Heads::Of(queries), Heads::Of(weights), cache, selection);
      device->latent().Attend({.queries = Heads::Of(queries),
                               .cache = cache,
                               .selection = selection,
                               .out = Heads::Of(out)});
    });
    return device.Read(out);
  };
  const Values entries = RandomValues((kRows + 1) * kWidth, 1);
  EXPECT_EQ(run(entries, 1), run({entries.begin() + kWidth, entries.end()}, 0));
}

struct SelectCase {
  int heads;
  int width;
  int ratio;
  int most;
  int length;
  int rows;
  float grain;  // Inputs are multiples of this, so that every sum is exact and scores tie.
};

std::vector<int32_t> SelectInChunks(Device device, const SelectCase& test, int chunk) {
  const auto random = [&](int count, int seed) {
    Values values = RandomValues(count, seed);
    for (float& value : values) value = std::round(value / test.grain) * test.grain;
    return values;
  };
  const Sequence sequence(device, random(test.length * test.width, 1), test.width, test.ratio);
  const int columns = test.heads * test.width;
  const Tensor queries = device.Put(random(test.rows * columns, 2), columns);
  const Tensor weights = device.Put(random(test.rows * test.heads, 3), test.heads);
  const Tensor out = device.Poisoned(test.rows, test.most);
  sequence.InChunks(test.rows, chunk, [&](int first, int count) {
    device->latent().Select(Heads::Of(queries.Rows(first, count), test.heads),
                            Heads::Of(weights.Rows(first, count)), sequence.cache(),
                            Selection::In(out.Rows(first, count)));
  });
  const Values bits = device.Read(out);
  std::vector<int32_t> selected;
  for (int row = 0; row < test.rows; ++row) {
    const int visible = sequence.cache().Visible(test.length - test.rows + row);
    for (int i = 0; i < std::min(test.most, visible); ++i) {
      selected.push_back(std::bit_cast<int32_t>(bits[row * test.most + i]));
    }
  }
  return selected;
}

TEST_P(BackendTest, SelectIsExactAndBreaksTiesByPosition) {
  for (const SelectCase test : {SelectCase{1, 2, 1, 5, 20, 20, 1},
                                {3, 6, 4, 2, 21, 21, 1},
                                {37, 22, 1, 9, 150, 3, 0.25},
                                {32, 128, 1, 40, 70, 2, 0.5},
                                {2, 4, 1, 700, 4500, 3, 1},
                                {5, 8, 1, 2048, 9000, 2, 0.125}}) {
    SCOPED_TRACE(test.width);
    const std::vector<int32_t> expected = SelectInChunks(Plain(), test, test.rows);
    ASSERT_EQ(SelectInChunks(Tested(), test, test.rows), expected);
    ASSERT_EQ(SelectInChunks(Tested(1), test, 1), expected);
  }
}

struct AttendCase {
  int heads;
  int width;
  int values;  // If fewer than `width`, the queries come in two parts.
  int ratio;
  int length;
  int rows;
  int most = 0;    // If set, only so many entries are selected, and most others are NaNs.
  int listed = 0;  // If set, there are sinks too.
  bool fp8 = false;
};

// [rows, listed] addresses of random entries. Most of the first hundred, and some others, are null.
const void* const* ListEntries(Device& device, const AttendCase& test, DType type) {
  const Values values = RandomValues(test.listed * test.width, 5);
  Values stored(values.size());
  for (size_t i = 0; i < values.size(); ++i) {
    StoreValue(values[i], type, reinterpret_cast<std::byte*>(stored.data()) + i * SizeOf(type));
  }
  const auto* base = reinterpret_cast<const std::byte*>(device.Put(stored, 1).data);
  Values addresses(2 * test.rows * test.listed);
  for (int i = 0; i < test.rows * test.listed; ++i) {
    const int entry = i % test.listed;
    const bool absent = entry < std::min(100, test.listed - 1) - i / test.listed || i % 7 == 6;
    const std::byte* address = base + entry * test.width * SizeOf(type);
    if (!absent) std::memcpy(&addresses[2 * i], static_cast<const void*>(&address), 8);
  }
  return reinterpret_cast<const void* const*>(device.Put(addresses, 1).data);
}

Values AttendInChunks(Device device, Precision precision, const AttendCase& test, int chunk) {
  Values entries = RandomValues(test.length * test.width, 1);
  Values selected(test.rows * test.most);
  for (size_t i = 0; i < selected.size(); ++i) {
    selected[i] = std::bit_cast<float>(static_cast<int>(i % test.most * 3 + i / test.most % 2));
  }
  for (size_t i = 0; test.most > 0 && i < entries.size(); ++i) {
    if (i / test.width / test.ratio % 3 == 2) entries[i] = NAN;
  }
  const Sequence sequence(device, entries, test.width, test.ratio, test.fp8);
  const int columns = test.heads * test.width;
  const Tensor queries = device.Put(RandomValues(test.rows * columns, 2), columns);
  const Tensor selection = test.most > 0 ? device.Put(selected, test.most) : Tensor();
  const Tensor out = device.Poisoned(test.rows, test.heads * test.values);
  LatentAttendArgs args = {.scale = 2 / std::sqrt(1.0F * test.width), .cache = sequence.cache()};
  const void* const* listed = nullptr;
  if (test.listed > 0) {
    args.sinks = device.Put(RandomValues(test.heads, 3, 3), test.heads);
    listed = ListEntries(device, test,
                         precision == Precision::kFloat32 ? DType::kFloat32 : DType::kBFloat16);
  }
  sequence.InChunks(test.rows, chunk, [&](int first, int count) {
    const Heads whole = Heads::Of(queries.Rows(first, count), test.heads);
    args.queries = whole.Columns(0, test.values);
    args.query_ends = whole.Columns(test.values, test.width - test.values);
    args.selection = Selection::In(selection.Rows(first, count));
    args.listed = {listed + first * test.listed, test.listed};
    args.out = Heads::Of(out.Rows(first, count), test.heads);
    device->latent().Attend(args);
  });
  return device.Read(out);
}

TEST_P(BackendTest, LatentAttention) {
  // The inputs are exact in bfloat16, but a backend may round the softmax's weights to it.
  const float tolerance = precision() == Precision::kFloat32 ? 3e-5 : 1e-2;
  for (const AttendCase test : {AttendCase{1, 3, 1, 1, 70, 70},
                                {37, 28, 20, 1, 262, 9},
                                {2, 576, 512, 1, 70, 2},
                                {2, 6, 4, 1, 4400, 2},
                                {5, 40, 32, 1, 900, 3, 270},
                                {4, 18, 18, 4, 13, 13, 0, 5},
                                {3, 32, 32, 4, 300, 3, 20, 128},
                                {3, 8, 8, 128, 258, 5, 0, 3},
                                {3, 8, 8, 0, 4, 4, 0, 300},
                                {2, 576, 512, 1, 40, 2, 0, 0, /*fp8=*/true},
                                {5, 28, 20, 1, 300, 9, 90, 0, /*fp8=*/true}}) {
    if (test.fp8 && precision() == Precision::kFloat32) continue;
    SCOPED_TRACE(testing::Message() << test.width << " wide, " << test.length << " long");
    const Values whole = AttendInChunks(Tested(1), precision(), test, test.rows);
    ASSERT_TRUE(
        Near(whole, AttendInChunks(Plain(), Precision::kFloat32, test, test.rows), tolerance));
    ASSERT_EQ(AttendInChunks(Tested(2), precision(), test, 1), whole);
    ASSERT_EQ(AttendInChunks(Tested(3), precision(), test, 7), whole);
  }
}

}  // namespace
}  // namespace tandem
