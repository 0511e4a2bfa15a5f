tandem_library(tandem_device SOURCES device.cc DEPS tandem_cpu tandem_cuda_loader)

file(GLOB_RECURSE scheduler_sources CONFIGURE_DEPENDS scheduler/*.cc)
tandem_library(tandem_scheduler SOURCES ${scheduler_sources} DEPS tandem_engine tandem_wire)

file(GLOB rank_sources CONFIGURE_DEPENDS ranks/*.cc)
tandem_library(tandem_ranks SOURCES ${rank_sources}
  DEPS tandem_engine tandem_ranks_proto tandem_runtime)

# One unit, since its files share their costly headers. No pass spends its time here, so less
# optimisation will do.
file(GLOB program_sources CONFIGURE_DEPENDS kernel_check/*.cc service/*.cc versions/*.cc)
tandem_program(tandem-worker
  SOURCES capture.cc follow.cc identify.cc kernel_flags.cc main.cc plan.cc rank_options.cc run.cc serve.cc
          supervisor.cc ${program_sources}
  DEPS tandem_device tandem_flags tandem_ranks tandem_scheduler tandem_serving)
target_compile_options(tandem-worker PRIVATE -O1)
