tandem_library(tandem_engine
  SOURCES checkpoint/config.cc checkpoint/safetensors.cc checkpoint/weight_loader.cc engine.cc
          layers/attention.cc layers/linear.cc layers/rotary.cc load.cc models/dense.cc
          models/dense_config.cc paged_engine.cc
  DEPS tandem_contract tandem_support absl::crc32c)
