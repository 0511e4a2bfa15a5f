tandem_library(tandem_device SOURCES device.cc DEPS tandem_cpu tandem_cuda_loader)
tandem_library(tandem_scheduler
  SOURCES prefix_cache.cc prompt_pacer.cc row_reporter.cc scheduler.cc sequence.cc
          speculation/guess.cc speculation/pass_costs.cc speculation/speculator.cc tenants.cc
  DEPS tandem_engine tandem_wire)
tandem_program(tandem-worker
  SOURCES capture.cc main.cc plan.cc rank.cc replica_info.cc service.cc
  DEPS tandem_device tandem_flags tandem_scheduler tandem_serving)
