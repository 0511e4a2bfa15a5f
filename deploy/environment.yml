# The compiler and every C++ library that Tandem builds with. deploy/setup.sh installs it.
name: tandem-build
channels:
  - conda-forge
dependencies:
  - gxx_linux-64=14.4.0
  # With an older sysroot, -O0 builds can drop libpthread and std::mutex silently stops locking.
  - sysroot_linux-64=2.34
  - cmake=4.4.4
  - ninja=1.13.2
  - ccache=4.14
  - pkg-config
  - zlib
  - libgrpc=1.83.1
  - libprotobuf=7.35.1
  - libabseil=20260526.0
  - libhwy=1.4.0
  - nlohmann_json=3.12.0
  - libcurl=8.23.0
  - libedit=3.1.20260512
  - openssl=3
  - pcre2=10.47
  - libutf8proc=2.11.3
  - cli11=2.7.2
  - libboost-devel=1.91.0
  - prometheus-cpp=1.3.0
  - gtest=1.17.0
  - gmock=1.17.0
