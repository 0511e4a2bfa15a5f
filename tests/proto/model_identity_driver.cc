// Prints the identity of the model in a folder as JSON, for scripted workers to name as theirs.

#include <iostream>
#include <nlohmann/json.hpp>

#include "absl/log/check.h"
#include "proto/model_files/model_identity.h"

int main(int argc, char** argv) {
  QCHECK_EQ(argc, 2) << "usage: model_identity_driver FOLDER";
  const absl::StatusOr<tandem::ModelIdentity> identity = tandem::ModelIdentity::Of(argv[1]);
  QCHECK_OK(identity.status());
  std::cout << nlohmann::json{
      {"weights", identity->weights}, {"settings", identity->settings}, {"files", identity->files}};
}
