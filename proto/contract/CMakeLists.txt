# What router and worker must compute alike. It depends on the standard library alone.
add_library(tandem_contract STATIC noise.cc policy_state.cc process_row.cc row.cc sampling_settings.cc)
