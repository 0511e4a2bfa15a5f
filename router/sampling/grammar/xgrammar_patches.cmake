# Replaces two of ${xgrammar_sources} by edited copies.

# Between these two, `source` holds the text of ${xgrammar}/cpp/${name}.
macro(begin_patch name)
  set(original ${xgrammar}/cpp/${name})
  set(patched ${CMAKE_CURRENT_BINARY_DIR}/patched_${name})
  file(READ ${original} source)
endmacro()
macro(end_patch)
  file(CONFIGURE OUTPUT ${patched} CONTENT "@source@" @ONLY)
  list(REMOVE_ITEM xgrammar_sources ${original})
  list(APPEND xgrammar_sources ${patched})
endmacro()

function(replace_in_source place text)
  string(REPLACE "${place}" "${text}" changed "${source}")
  if(changed STREQUAL source)
    message(FATAL_ERROR "${original} no longer has: ${place}")
  endif()
  set(source "${changed}" PARENT_SCOPE)
endfunction()
function(insert_in_source place text)
  replace_in_source("${place}" "${text} ${place}")
  set(source "${source}" PARENT_SCOPE)
endfunction()

# The compiler makes a parser for each state of the grammar, and making one takes time in proportion
# to the number of rules. With hundreds of tools, that square outweighs all else. So one parser is
# used again and again, which is safe since we compile on one thread.
begin_patch(grammar_compiler.cc)
insert_in_source("AdaptiveTokenMask GetAdaptiveTokenMask(bool is_root_rule);" [[
  bool RestartAt(const ParserState& state) {
    if (has_budget_rules_ || has_char_budget_rules_ || capture_tracking_) return false;
    rule_id_to_completable_states_.PopBack(rule_id_to_completable_states_.size());
    scanable_state_history_.PopBack(scanable_state_history_.size());
    is_completed_.clear();
    init_rule_id_ = state.rule_id;
    initial_state_ = state;
    PushStateAndExpand(state);
    return true;
  }
]])
insert_in_source("auto add_adaptive_token_mask =" "std::optional<GrammarMatcherForTokenMaskCache> parser;")
replace_in_source("auto grammar_matcher = GrammarMatcherForTokenMaskCache("
                  "if (!parser || !parser->RestartAt(state)) parser.emplace(")
replace_in_source("grammar_matcher.GetAdaptiveTokenMask(" "parser->GetAdaptiveTokenMask(")
end_patch()

# The matcher cannot be interrupted, and an ambiguous grammar can keep it busy for hours. So its
# parser counts its work: 16 for each item that it makes, and 1 for each that it looks at. Once none
# is left it takes every item as seen, which ends its work at once. matcher_internals.h sets the count.
begin_patch(earley_parser.cc)
insert_in_source("using GrammarExprType =" "thread_local int64_t parser_work_left = INT64_MAX;")
insert_in_source("if (size_ > transition_threshold_) {\n    return visited_set_.find"
                 "if ((parser_work_left -= 16) < 0) return true;")
insert_in_source("return StateEqualForParsing()(s.second, state_)"
                 "if (--parser_work_left < 0) return true;")
insert_in_source("if (ref_id != state.rule_id) {" "if (--parser_work_left < 0) break;")
# Each rule would get a table as long as the whole grammar has states. No two rules share a state,
# so one table serves them all.
replace_in_source("fsm_state_flags_cache_[rule_id]" "fsm_state_flags_cache_[0]")
end_patch()
