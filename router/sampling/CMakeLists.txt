tandem_library(tandem_samplers SOURCES constrained_sampler.cc policies.cc sampler.cc token_rules.cc
  DEPS tandem_sampling)
tandem_library(tandem_resolve_sampler SOURCES checkpoint_defaults.cc resolve_sampler.cc
  DEPS tandem_inference_proto tandem_samplers tandem_files)
