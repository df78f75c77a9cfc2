#!/usr/bin/env bash
# Installs the last commit as users would, and runs the main job on the CPU kernels outside any checkout.
#
# usage: scripts/check_installs.sh      It needs python3.13, python3.15, uv, ccache and a C++ compiler.
set -euo pipefail
checkout=$(realpath "$(dirname "$0")/..")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH VIRTUAL_ENV
export JAXGEMM_CUDA=OFF JAX_PLATFORMS=cpu

# Each installer builds in a new directory. With the build inside it, and all of them under one base, the sources have the
# same relative paths each time, so that the kernels are compiled once.
export TMPDIR=$work UV_CACHE_DIR=$work/uv SKBUILD_BUILD_DIR=build
export CMAKE_CXX_COMPILER_LAUNCHER=ccache CCACHE_BASEDIR=$work CCACHE_NOHASHDIR=1

git clone --quiet "$checkout" clone
cp clone/examples/train_moe.py .
uv build --quiet --sdist --out-dir dist clone

# make_source KIND PYTHON prints what to give an installer.
make_source() {
  case $1 in
    git) echo "git+file://$work/clone" ;;
    sdist) echo "$work"/dist/*.tar.gz ;;
    wheel) uv build --quiet --wheel --python "$2" --out-dir "wheels/$2" dist/*.tar.gz && echo "$work/wheels/$2"/*.whl ;;
  esac
}

# check_install SOURCE_KIND INSTALLER PYTHON JAX_REQUIREMENT
check_install() {
  local kind=$1 installer=$2 python=$3 jax=$4
  echo "-- $kind, $installer, $python, $jax (at $SECONDS s)"
  local source install
  source=$(make_source "$kind" "$python")
  "$python" -m venv --clear venv
  case $installer in
    pip) install=(venv/bin/pip install --quiet --no-compile) ;;
    uv) install=(uv pip install --quiet --python venv/bin/python) ;;
  esac

  "${install[@]}" "$jax"
  local user_jax
  user_jax=$(echo venv/lib/*/site-packages/jax-*.dist-info)
  "${install[@]}" "$source"
  [ -d "$user_jax" ] || { echo "Installing replaced the user's jax." >&2; exit 1; }

  basename "$user_jax" .dist-info
  venv/bin/python train_moe.py --steps 4 --tokens 256 >report
  grep "^grouped_matmul .*CPU kernels: " report
  grep "^moe_mlp .*CPU kernels: " report
}

# Every pair of source kind, installer and jax version runs.
oldest=(python3.13 jax==0.10.2)
newest=(python3.15 jax)
check_install sdist pip "${oldest[@]}"
check_install sdist uv "${newest[@]}"
check_install git pip "${newest[@]}"
check_install git uv "${oldest[@]}"
check_install wheel pip "${newest[@]}"
check_install wheel uv "${oldest[@]}"
echo "Passed in $SECONDS s"
