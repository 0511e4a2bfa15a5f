#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace tandem {

// A string in a Python file, with adjacent literals joined.
struct PythonString {
  // The last name or string before it, such as its variable's or its key in a dictionary.
  std::string label;
  // As it would be written between double quotes on one line, in Python or in Jinja. The fields of
  // an f-string stay as they are.
  std::string escaped;
};

// Finds the strings without running or checking anything.
std::vector<PythonString> ReadPythonStrings(std::string_view source);

}  // namespace tandem
