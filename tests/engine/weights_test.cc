// Loading adapters, and replacing the whole weights.

#include <gmock/gmock.h>

#include <cmath>

#include "tests/engine/random_adapter.h"
#include "tests/engine/tiny_engine.h"
#include "tests/status_helpers.h"
#include "tests/temporary_folder.h"

namespace tandem {
namespace {

using testing::HasSubstr;

std::vector<float> SecondLogits(Engine& engine, AdapterId adapter = kNoAdapter) {
  const auto state = Must(engine.NewState(adapter));
  Must(engine.ForwardToken(3, 0, *state));
  return Must(engine.ForwardToken(4, 1, *state));
}

absl::StatusOr<std::string> AnyHash() { return "hash"; }

TEST(Adapters, ChangeOnlyTheirOwnSequences) {
  const auto engine = Must(LoadTinyEngine()).engine;
  const std::vector<float> base = SecondLogits(*engine);
  const AdapterId first = Must(engine->LoadAdapter(RandomAdapter(*engine, 4, 1)));
  const AdapterId second = Must(engine->LoadAdapter(RandomAdapter(*engine, 4, 2)));
  const std::vector<float> of_second = SecondLogits(*engine, second);
  EXPECT_NE(of_second, base);
  EXPECT_NE(of_second, SecondLogits(*engine, first));

  const auto orphan = Must(engine->NewState(first));
  EXPECT_EQ(ErrorOf(engine->UnloadAdapter(first)), "");
  EXPECT_THAT(ErrorOf(engine->ForwardToken(1, 0, *orphan)), HasSubstr("is not loaded"));
  EXPECT_EQ(orphan->length(), 0);
  EXPECT_THAT(ErrorOf(engine->UnloadAdapter(first)), HasSubstr("is not loaded"));
  EXPECT_EQ(SecondLogits(*engine, second), of_second);
  EXPECT_EQ(SecondLogits(*engine), base);
}

TEST(ReplaceWeights, GivesWhatAStartWouldAndKeepsAdapters) {
  const TemporaryFolder folder;
  WriteTinyModel(folder, /*seed=*/2);
  const LoadedEngine fresh = Must(LoadTinyEngine({}, Precision::kBFloat16, 1, /*seed=*/2));
  const LoadedEngine served = Must(LoadTinyEngine());
  Engine& engine = *served.engine;
  const LoraAdapter adapter = RandomAdapter(engine, 4, 1);
  const AdapterId id = Must(engine.LoadAdapter(adapter));

  EXPECT_EQ(ErrorOf(engine.CheckWeights(folder.path())), "");
  EXPECT_EQ(Must(engine.ReplaceWeights(folder.path(), AnyHash)), fresh.numeric_class);
  EXPECT_NE(served.numeric_class, fresh.numeric_class);
  EXPECT_EQ(SecondLogits(engine), SecondLogits(*fresh.engine));
  EXPECT_EQ(SecondLogits(engine, id),
            SecondLogits(*fresh.engine, Must(fresh.engine->LoadAdapter(adapter))));
}

TEST(ReplaceWeights, ARefusalLeavesTheOldOnes) {
  const auto engine = Must(LoadTinyEngine()).engine;
  const std::vector<float> before = SecondLogits(*engine);
  const TemporaryFolder folder;
  const std::filesystem::path file = folder.path() / "model.safetensors";
  const auto refusal = [&](Engine::WeightsHash hash = AnyHash) {
    std::string error = ErrorOf(engine->ReplaceWeights(folder.path(), hash));
    EXPECT_EQ(SecondLogits(*engine), before);
    return error;
  };
  const auto overwrite_end = [&](int count, float value) {
    std::fstream stream(file, std::ios::in | std::ios::out | std::ios::binary);
    stream.seekp(-4 * count, std::ios::end);
    while (count-- > 0) stream.write(reinterpret_cast<const char*>(&value), sizeof(value));
  };

  WriteTinyModel(folder, /*seed=*/2);
  EXPECT_EQ(refusal([] { return absl::AbortedError("changed"); }), "changed");
  {
    const auto state = Must(engine->NewState());
    Must(engine->ForwardToken(1, 0, *state));
    EXPECT_THAT(refusal(), HasSubstr("the cache is in use"));
  }
  overwrite_end(1, NAN);
  EXPECT_THAT(refusal(), HasSubstr("layers.1.mlp.down_proj.bias holds a NaN"));
  overwrite_end(3 * kTinyWidth, 3e38F);
  EXPECT_THAT(refusal(), HasSubstr("logits that are not finite"));
  resize_file(file, file_size(file) - 1);
  EXPECT_THAT(refusal(), HasSubstr("is truncated"));
  EXPECT_THAT(ErrorOf(engine->CheckWeights(folder.path())), HasSubstr("is truncated"));
}

}  // namespace
}  // namespace tandem
