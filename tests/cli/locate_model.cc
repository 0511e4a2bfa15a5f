// Usage: locate_model MODEL text|all [REVISION]. Prints the model's folder, or an error.

#include <iostream>
#include <string_view>

#include "proto/model_files/model_location.h"

int main(int argc, char** argv) {
  if (argc < 3) return 2;
  tandem::ModelReference model{.name = argv[1]};
  if (argc > 3) model.revision = argv[3];
  const bool all = std::string_view(argv[2]) == "all";
  const auto folder =
      tandem::LocateModel(model, all ? tandem::ModelFiles::kAll : tandem::ModelFiles::kText);
  if (!folder.ok()) {
    std::cerr << "error: " << folder.status().message() << '\n';
    return 1;
  }
  std::cout << folder->string() << '\n';
}
