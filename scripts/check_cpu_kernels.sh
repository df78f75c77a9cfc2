#!/usr/bin/env bash
# Checks the CPU kernels with other compilers, on each instruction set, and under the sanitizers.
#
# usage: scripts/check_cpu_kernels.sh [STEP ...]      steps: sets arm address thread
#
# It needs x86-64 Linux with AVX2, and an environment with '.[test]', nanobind, cmake and ninja. On Debian, also:
#   apt-get install clang libclang-rt-dev g++-aarch64-linux-gnu qemu-user
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# build_target NAME TARGET FLAGS [CMAKE_OPTION ...]
build_target() {
  cmake -S . -B "$work/$1" -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=Release -DJAXGEMM_CPU=ON -DJAXGEMM_CUDA=OFF \
    -DPython_EXECUTABLE="$(command -v python)" -DCMAKE_CXX_FLAGS="$3" -DJAXGEMM_WARNINGS="-Wall -Wextra -Werror" "${@:4}"
  cmake --build "$work/$1" --target "$2" -- --quiet
}

# build_sanitized NAME TARGET SANITIZER_FLAGS [CMAKE_OPTION ...]
build_sanitized() {
  build_target "$1" "$2" "$3 -fno-sanitize-recover=all" -DCMAKE_CXX_COMPILER=clang++ \
    -DCMAKE_CXX_FLAGS_RELEASE="-O1 -g1" "${@:4}"
}

cpu_tests=(python -P -m pytest -q -n2 --require-cpu -m "cpu and not slow and not accelerator")

# The installed kernels' values, on each set that this CPU has besides their default.
check_sets() {
  for name in $(python -c "import jaxgemm_kernels.cpu as cpu; print(*cpu.instruction_sets[1:])"); do
    echo "-- $name"
    JAXGEMM_CPU_ISA=$name "${cpu_tests[@]}" \
      tests/test_{cpu_gemm,cpu_quantized,quantized,grouped_matmul,batched,swiglu,moe_mlp,edge_cases}.py
  done
}

# CMake runs only this machine's Python, which needs no emulator.
check_arm() {
  build_target arm cpu_without_xla "" -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
    -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_CROSSCOMPILING_EMULATOR=env
  qemu-aarch64 -L /usr/aarch64-linux-gnu "$work/arm/ffi/cpu/cpu_without_xla"
}

# On the emulating build, so that the logic of AVX-512 and Arm runs whatever this CPU has.
check_address() {
  local flags="-fsanitize=address,signed-integer-overflow,shift -fsanitize-address-outline-instrumentation" # compiles faster
  build_sanitized address cpu_module "$flags" -DJAXGEMM_EMULATE=ON
  cmake --build "$work/address" --target cpu_without_xla -- --quiet
  for name in avx512_bf16 avx512 avx2 baseline; do JAXGEMM_CPU_ISA=$name "$work/address/ffi/cpu/cpu_without_xla" 200; done

  runtime="$(clang++ -print-file-name=libclang_rt.asan-x86_64.so) $(clang++ -print-file-name=libstdc++.so)"
  path=$work/address${PYTHONPATH:+:$PYTHONPATH}
  run_tests() {
    echo "-- $1"
    JAXGEMM_CPU_ISA=$1 PYTHONPATH=$path LD_PRELOAD=$runtime ASAN_OPTIONS=detect_leaks=0 \
      "${cpu_tests[@]}" --capture=sys "${@:2}"
  }
  run_tests avx512_bf16 tests/test_{cpu_gemm,cpu_quantized,swiglu,edge_cases}.py -k "not every_config"
  for name in avx512 avx2 baseline; do run_tests "$name" tests/test_cpu_gemm.py -k "bfloat16 and not large_k"; done
}

# The threading is the same on every instruction set, so this builds the baseline alone.
check_thread() {
  build_sanitized thread cpu_without_xla -fsanitize=thread -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=generic \
    -DCMAKE_CROSSCOMPILING_EMULATOR=env
  TSAN_OPTIONS=halt_on_error=1 timeout 300 "$work/thread/ffi/cpu/cpu_without_xla"
}

[ $# -gt 0 ] || set -- sets arm address thread
for step in "$@"; do
  echo "== $step (at $SECONDS s)"
  "check_$step"
done
