#include "proto/support/model_identity.h"

#include <gtest/gtest.h>

#include "tests/status_helpers.h"
#include "tests/temporary_folder.h"

namespace tandem {
namespace {

TEST(ModelIdentity, HashesTheFilesThatAreLoaded) {
  const TemporaryFolder folder;
  const auto hash = [&] { return Must(ModelIdentity::Of(folder.path())).weights; };
  const auto hash_with = [&](const char* file, char content) {
    folder.Write(file, std::string(1000, content));
    return hash();
  };
  folder.Write("config.json", "{}");
  folder.Write("model.safetensors.index.json",
               R"({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}})");
  EXPECT_EQ(hash_with("1.safetensors", 'a'), "");
  const std::string sharded = hash_with("2.safetensors", 'b');
  EXPECT_NE(sharded, "");
  EXPECT_NE(hash_with("2.safetensors", 'c'), sharded);

  const std::string single = hash_with("model.safetensors", 'd');
  EXPECT_EQ(hash_with("2.safetensors", 'b'), single);
  EXPECT_NE(hash_with("model.safetensors", 'e'), single);
}

}  // namespace
}  // namespace tandem
