# What find_package(Tandem) reads. It gives Tandem::engine, Tandem::cpu and Tandem::samplers.
include(CMakeFindDependencyMacro)
find_dependency(Threads)
find_dependency(OpenSSL)
find_dependency(absl CONFIG)
find_dependency(hwy CONFIG)
find_dependency(nlohmann_json CONFIG)
find_dependency(pcre2 CONFIG COMPONENTS 8BIT)
include(${CMAKE_CURRENT_LIST_DIR}/TandemTargets.cmake)
