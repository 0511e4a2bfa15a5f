# shellcheck shell=bash
# Functions that install Tandem's toolchain and build it. Source this file.
# Everything installed lives under $TANDEM_HOME; delete that folder to undo it.

tandem_root=$(cd -P "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
tandem_home=${TANDEM_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/tandem}

die() {
  echo "error: $*" >&2
  exit 1
}

# Downloads micromamba from its makers' releases to the path $1.
fetch_micromamba() {
  local url=${TANDEM_MICROMAMBA_URL:-https://github.com/mamba-org/micromamba-releases/releases/download/2.9.0-0/micromamba-linux-64}
  local expected=${TANDEM_MICROMAMBA_SHA256:-366cd9cd8be14df1ab8ed50352a82111082a36686b2d389fdb79a92c3fafb3e3}
  mkdir -p "$(dirname "$1")"
  if command -v curl >/dev/null; then
    curl --fail --location --silent --show-error --output "$1.part" "$url" || die "cannot download $url"
  elif command -v wget >/dev/null; then
    wget --quiet --output-document "$1.part" "$url" || die "cannot download $url"
  else
    die "curl or wget is needed to download micromamba (apt-get install curl)"
  fi
  local actual
  actual=$(sha256sum <"$1.part" | cut -d' ' -f1)
  if [ "$actual" != "$expected" ]; then
    rm -f "$1.part"
    die "$url has SHA-256 $actual; expected $expected"
  fi
  chmod +x "$1.part"
  mv "$1.part" "$1"
}

# Creates the environment of the conda file $2 at the prefix $1, with whichever installer is at hand.
create_environment() {
  local own=$tandem_home/bin/micromamba installer
  installer=$(command -v micromamba || command -v mamba || command -v conda || echo "$own")
  [ -x "$installer" ] || fetch_micromamba "$own"
  if [ "$(basename "$installer")" = micromamba ]; then
    "$installer" create --yes --quiet --root-prefix "$tandem_home/mamba" --prefix "$1" --file "$2"
  else
    "$installer" env create --yes --quiet --prefix "$1" --file "$2"
  fi
}

# Prints the prefix of the environment named $1, made from the conda file $2 and the optional pip
# requirements $3. The prefix is named after their contents, so a changed pin installs afresh.
environment() {
  [ "$(uname -sm)" = "Linux x86_64" ] || die "the pinned toolchain is for Linux x86_64; this is $(uname -sm)"
  local prefix
  prefix=$tandem_home/envs/$1-$(cat "${@:2}" | sha256sum | cut -c1-10)
  mkdir -p "$tandem_home/envs"
  (
    flock 9
    [ ! -e "$prefix/.complete" ] || exit 0
    echo "Installing the $1 environment into $prefix"
    rm -rf "$prefix"
    create_environment "$prefix" "$2" || die "cannot install $2"
    if [ $# -gt 2 ]; then
      "$prefix/bin/python" -m pip install --quiet --root-user-action ignore --requirement "$3" ||
        die "cannot install $3"
    fi
    touch "$prefix/.complete"
  ) >&2 9>"$prefix.lock" || return 1
  echo "$prefix"
}

test_environment() {
  environment test "$tandem_root/tests/environment.yml" "$tandem_root/tests/requirements.txt"
}

# Prints the folder of XGrammar's C++ sources. No conda package has them, so pip downloads the source
# archive and checks its hash. Pip also reads the archive's metadata, but compiles nothing.
xgrammar_source() {
  local version=0.2.8 sha256=8305646fd2b319d6c3003f51a1665e54cbbe9cba1fb636bc41d0b46434ccbb80
  local name=xgrammar-$version
  local folder=$tandem_home/sources/$name
  mkdir -p "$tandem_home/sources"
  (
    flock 9
    [ ! -e "$folder" ] || exit 0
    prefix=$(environment pip "$tandem_root/deploy/pip.yml") || exit 1
    rm -rf "$folder.part"
    mkdir "$folder.part" && cd "$folder.part" || exit 1
    echo "xgrammar==$version --hash=sha256:$sha256" >requirements.txt
    "$prefix/bin/python" -m pip download --quiet --no-deps --no-binary xgrammar \
      --requirement requirements.txt || die "cannot download the source of XGrammar $version"
    tar --extract --no-same-owner --file "$name.tar.gz" \
      "$name"/{LICENSE,NOTICE,cpp,include,3rdparty/picojson,3rdparty/dlpack/include} || exit 1
    mv "$name" "$folder" && rm -rf "$folder.part"
  ) >&2 9>"$folder.lock" || return 1
  echo "$folder"
}

# Puts the toolchain on the PATH, and its prefix in $build_env.
use_toolchain() {
  build_env=$(environment build "$tandem_root/deploy/environment.yml") || exit 1
  export PATH=$build_env/bin:$PATH
  # With paths taken from the checkout's root, all clones share what any of them compiled.
  export CCACHE_DIR=${CCACHE_DIR:-$tandem_home/ccache} CCACHE_BASEDIR=$tandem_root CCACHE_NOHASHDIR=1
}

# Prints the prefix of the CUDA toolkit, or nothing if the GPU backend is not to be built. It is built
# on a machine with an NVIDIA driver, and wherever the toolkit has been installed for the tests.
# TANDEM_CUDA=1 or 0 overrides that.
cuda_toolkit() {
  local usual=0
  if [ -e /dev/nvidiactl ] || compgen -G "$tandem_home/envs/cuda-*/.complete" >/dev/null; then usual=1; fi
  [ "${TANDEM_CUDA:-$usual}" = 0 ] || environment cuda "$tandem_root/deploy/cuda.yml"
}

# Configures build/ and builds the given targets, or all of them.
build_tandem() {
  use_toolchain
  local build=$tandem_root/build cuda
  cuda=$(cuda_toolkit) || exit 1
  # Configures afresh after a changed pin, or after the checkout has moved.
  if [ ! -e "$build/build.ninja" ] ||
    ! grep -qsxF "CMAKE_PREFIX_PATH:PATH=$build_env" "$build/CMakeCache.txt" ||
    ! grep -qsxF "TANDEM_CUDA_ROOT:PATH=$cuda" "$build/CMakeCache.txt" ||
    ! grep -qsxF "CMAKE_HOME_DIRECTORY:INTERNAL=$tandem_root" "$build/CMakeCache.txt"; then
    cmake --fresh -S "$tandem_root" -B "$build" -G Ninja --log-level=WARNING \
      -DCMAKE_PREFIX_PATH:PATH="$build_env" -DTANDEM_CUDA_ROOT:PATH="$cuda" \
      -DCMAKE_CXX_COMPILER="$build_env/bin/x86_64-conda-linux-gnu-g++" \
      -DCMAKE_CXX_COMPILER_LAUNCHER="$build_env/bin/ccache"
  fi
  cmake --build "$build" --parallel "${TANDEM_BUILD_JOBS:-$(nproc)}" --target "${@:-all}"
}
