#pragma once

#include <map>
#include <string>
#include <vector>

#include "router/sampling/grammar/regex_syntax.h"

namespace tandem {

// The EBNF rules for the schemas of one grammar. Each rule costs passes over the vocabulary, so
// equal ones are shared, even between schemas. Any body may use these rules:
//   any, string, number, integer   A JSON value of that kind.
//   ws                             The white space inside brackets.
//   gap                            The white space after a colon.
class JsonRules {
 public:
  struct Rule {
    std::string body;
    std::vector<int> needs;  // The rules that every match goes through.
    bool is_choice = false;  // If set, a match goes through only one of `needs`.
    Count length;            // What a LengthCounter will ask of a string here.
  };

  static std::string Name(int rule);

  int Add(Rule rule);
  // A rule that can be referred to before its body is known. It matches any value until then.
  int Reserve();
  // Gives a reserved rule the matches of `target`.
  void Define(int reserved, int target);
  // For rules that need no others from Add. Equal names must have equal bodies.
  void AddNamed(std::map<std::string, std::string> bodies) { named_.merge(bodies); }
  // A number that is the same for equal keys, to make such names from.
  int IdOf(const std::string& key) { return ids_.try_emplace(key, ids_.size()).first->second; }

  const Rule& operator[](int rule) const { return rules_[rule]; }

  // Whether a rule has a match of finite length. The reserved rules so far must be final.
  bool Ends(int rule);

  // The whole grammar, whose rule `root` has this body.
  std::string Ebnf(const std::string& root) const;

 private:
  std::vector<Rule> rules_;
  std::vector<bool> ends_;  // For as many rules as there were at the last call of Ends.
  std::map<std::string, int> by_body_;
  std::map<std::string, std::string> named_;
  std::map<std::string, int> ids_;
};

}  // namespace tandem
