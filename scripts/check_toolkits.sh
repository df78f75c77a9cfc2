#!/usr/bin/env bash
set -euo pipefail

usage() {
  cat <<'END'
Builds the CUDA kernels with other toolkits than the machine's, and fails on an error, a spill or a serialised wgmma.

  scripts/check_toolkits.sh DIRECTORY [VERSION ...]     the versions are 12.4, 12.8 and 13, the newest of that series

It installs CUDA 12 from conda-forge and CUDA 13 from PyPI into DIRECTORY, and builds there; a later run reuses both. It
needs micromamba, GCC 13 or older, and a python3 with jaxlib, nanobind, nvidia-cutlass, cmake and ninja. CUDAARCHS names
the architectures (default: 75;80;90), and SOURCES is a regular expression for the only sources to compile.
END
}

case ${1:-} in
  -h | --help) usage; exit ;;
  "" | -*) usage >&2; exit 2 ;;
esac
root=$(cd "$(dirname "$0")/.." && pwd)
mkdir -p "$1"
directory=$(cd "$1" && pwd)
shift
(($#)) || set -- 12.4 12.8 13

# Each sets nvcc, and the flags that it needs.
install_from_conda_forge() {
  local prefix=$directory/$1
  nvcc=$prefix/bin/nvcc
  flags=
  [ -x "$nvcc" ] && return
  # The package cuda-nvcc would bring a GCC of its own too.
  micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "cuda-version=$1" \
    cuda-nvcc-tools cuda-nvcc-dev_linux-64 cuda-nvvm-impl cuda-cudart-dev cuda-cudart-static cuda-cccl
}

install_from_pypi() {
  local prefix=$directory/$1
  nvcc=$prefix/nvidia/cu$1/bin/nvcc
  flags=-L$prefix/nvidia/cu$1/lib # this nvcc looks in lib64
  [ -x "$nvcc" ] && return
  python3 -m pip install --quiet --target "$prefix" "cuda-toolkit[nvcc,cccl,crt,nvvm,cudart]==$1.*"
}

build_kernels() {
  local build=$1 targets=(all)
  CUDACXX=$nvcc CUDAFLAGS=$flags cmake --fresh -S "$root" -B "$build" -G Ninja -DCMAKE_BUILD_TYPE=Release \
    -DPython_EXECUTABLE="$(command -v python3)" -DJAXGEMM_CPU=OFF -DJAXGEMM_CUDA=ON \
    -DCMAKE_CUDA_ARCHITECTURES="${CUDAARCHS:-75;80;90}" || return
  if [ -n "${SOURCES:-}" ]; then
    mapfile -t targets < <(ninja -C "$build" -t targets all | grep -oE '^ffi/cuda/[^:]*\.o' | grep -E "$SOURCES")
    ((${#targets[@]})) || { echo "No source matches $SOURCES."; return 1; }
  fi
  # ptxas warns only as it compiles, so an object that is kept would hide its spills.
  find "$build" -name '*.cu.o' -delete
  cmake --build "$build" --target "${targets[@]}"
}

status=0
for version; do
  case $version in
    12.*) install_from_conda_forge "$version" ;;
    13) install_from_pypi "$version" ;;
    *) echo "The version must be 12.x or 13, got $version." >&2; exit 2 ;;
  esac
  log=$directory/build-$version.log
  start=$SECONDS
  result=passed
  if ! build_kernels "$directory/build-$version" >"$log" 2>&1; then
    tail -n 40 "$log"
    result="FAILED to build"
  elif grep -E 'spilled to local memory|C7508|C7510' "$log"; then
    result="FAILED: ptxas warned"
  fi
  [ "$result" = passed ] || status=1
  echo "nvcc $("$nvcc" --version | grep -oE 'V[0-9.]+'): $result after $((SECONDS - start)) s. The log is $log"
done
exit $status
