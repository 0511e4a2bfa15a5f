#include "proto/model_files/model_identity.h"

#include <gtest/gtest.h>

#include <cstdlib>
#include <nlohmann/json.hpp>

#include "proto/model_files/weight_hashes.h"
#include "proto/runtime/files.h"
#include "tests/status_helpers.h"
#include "tests/temporary_folder.h"

namespace tandem {
namespace {

namespace fs = std::filesystem;

using Tensors = std::vector<std::pair<std::string, std::string>>;  // Names and bytes.

std::string Safetensors(const Tensors& tensors, const char* type = "U8") {
  Json header = {{"__metadata__", {{"count", std::to_string(tensors.size())}}}};
  std::string data;
  for (const auto& [name, bytes] : tensors) {
    header[name] = {{"dtype", type},
                    {"shape", {bytes.size()}},
                    {"data_offsets", {data.size(), data.size() + bytes.size()}}};
    data += bytes;
  }
  const std::string text = header.dump();
  const uint64_t length = text.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + text + data;
}

class Identity : public testing::Test {
 protected:
  Identity() {
    setenv("HF_HOME", home.path().c_str(), 1);
    folder.Write("config.json", "{}");
  }

  ModelIdentity Read() const { return Must(ModelIdentity::Of(folder.path())); }

  std::string WeightsWith(const std::string& bytes, const char* file = "model.safetensors") const {
    folder.Write(file, bytes);
    return Read().weights;
  }

  std::string HashWithConfig(const char* config) const {
    folder.Write("config.json", config);
    return Read().hash();
  }

  const TemporaryFolder home;
  const TemporaryFolder folder;
};

TEST_F(Identity, IsTheSameHoweverTheTensorsAreSharded) {
  const std::pair<std::string, std::string> a = {"a", std::string(700'001, 'a')};
  const std::pair<std::string, std::string> b = {"b", "bb"};
  const std::pair<std::string, std::string> empty = {"c", ""};
  folder.Write("model.safetensors.index.json",
               R"({"weight_map": {"a": "2.safetensors", "b": "1.safetensors"}})");
  EXPECT_EQ(WeightsWith(Safetensors({b}), "1.safetensors"), "");
  const std::string sharded = WeightsWith(Safetensors({empty, a}), "2.safetensors");
  EXPECT_NE(sharded, "");
  EXPECT_EQ(WeightsWith(Safetensors({a, b, empty})), sharded);
  EXPECT_EQ(WeightsWith(Safetensors({empty, b, a})), sharded);
  EXPECT_EQ(Read().files.at("model.safetensors"), Sha256(Safetensors({empty, b, a})));
}

TEST_F(Identity, ChangesWithAnyByteNameOrType) {
  const std::string values(600'000, 'a');
  std::set<std::string> seen = {WeightsWith(Safetensors({{"a", values}, {"b", "x"}})),
                                WeightsWith(Safetensors({{"b", values}, {"a", "x"}})),
                                WeightsWith(Safetensors({{"a", values}, {"b", "x"}}, "I8"))};
  ASSERT_EQ(seen.size(), 3);
  const std::string file = Safetensors({{"a", values}, {"b", "x"}});
  // The first and last of a tensor, and those on both sides of a chunk's end.
  for (const size_t at :
       {file.size() - 600'001, (256UL << 10) - 1, 256UL << 10, file.size() - 2, file.size() - 1}) {
    std::string damaged = file;
    damaged[at] ^= 1;
    EXPECT_TRUE(seen.insert(WeightsWith(damaged)).second) << at;
  }
}

TEST_F(Identity, HasNoWeightsIfAFileIsNotWhole) {
  const std::string file = Safetensors({{"a", "aaaa"}});
  for (size_t length = 0; length < file.size(); ++length) {
    EXPECT_EQ(WeightsWith(file.substr(0, length)), "") << length;
  }
}

TEST_F(Identity, CoversEverySettingButThoseKnownToChangeNothing) {
  const std::string hash = HashWithConfig(R"({"a": 10000, "b": {"c": [1, 0.5]}})");
  EXPECT_EQ(HashWithConfig(R"({"b": {"c": [1.0, 5e-1], "dtype": "x"}, "a": 1e4, "use_cache": 0})"),
            hash);
  EXPECT_NE(HashWithConfig(R"({"a": 10000, "b": {"c": [1, 0.50001]}})"), hash);
  EXPECT_NE(HashWithConfig(R"({"a": 10000, "b": {"c": [1, 0.5]}, "new": null})"), hash);
}

TEST_F(Identity, RemembersALargeFileUntilItChanges) {
  const fs::path file = folder.path() / "model.safetensors";
  const std::string first = WeightsWith(Safetensors({{"a", std::string(9 << 20, 'a')}}));
  const fs::path note = *fs::directory_iterator(home.path() / "tandem/hashes");
  const std::string text = Must(ReadTextFile(note));
  home.Write(note, R"({"sha256": "remembered", "tensors": {}})");
  EXPECT_EQ(Read().files.at("model.safetensors"), "remembered");
  home.Write(note, text.substr(0, text.size() / 2));
  EXPECT_EQ(Read().weights, first);
  EXPECT_EQ(Must(ReadTextFile(note)), text);

  // As `cp -p` would replace it: the same place, size and time.
  const std::string stamp = CheckpointStamp(folder.path());
  const fs::file_time_type time = fs::last_write_time(file);
  folder.Write("model.safetensors", Safetensors({{"a", std::string(9 << 20, 'b')}}));
  fs::last_write_time(file, time);
  EXPECT_NE(CheckpointStamp(folder.path()), stamp);
  const std::string second = Read().weights;
  EXPECT_NE(second, first);

  setenv("HF_HOME", file.c_str(), 1);  // Nothing can be written under a file.
  EXPECT_EQ(Read().weights, second);
}

}  // namespace
}  // namespace tandem
