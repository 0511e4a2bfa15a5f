tandem_library(tandem_sharing SOURCES memory_budget.cc task_pool.cc)
tandem_library(tandem_inference SOURCES inference.cc memory_estimates.cc
  DEPS tandem_inference_proto tandem_sharing)
tandem_library(tandem_drafting
  SOURCES drafting/draft_feed.cc drafting/draft_workers.cc drafting/ngram_drafter.cc
  DEPS absl::flat_hash_map tandem_cluster tandem_samplers tandem_wire)
file(GLOB generation_sources CONFIGURE_DEPENDS *.cc)
list(FILTER generation_sources EXCLUDE REGEX "/(inference|memory_budget|memory_estimates|task_pool)\\.cc$")
tandem_library(tandem_generation
  SOURCES ${generation_sources}
  DEPS absl::crc32c absl::node_hash_map tandem_drafting tandem_grammar tandem_inference tandem_output tandem_resolve_sampler
       tandem_template tandem_tokenizer tandem_wire)
