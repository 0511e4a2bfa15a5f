tandem_library(tandem_samplers SOURCES constrained_sampler.cc policies.cc sampler.cc token_rules.cc
  DEPS tandem_sampling)
add_subdirectory(schema)
