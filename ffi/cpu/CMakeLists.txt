# The module jaxgemm_kernels.cpu.

option(JAXGEMM_EMULATE "For tests: build the AVX-512 kernels out of AVX2 instructions, and the baseline with Arm's register tiles" OFF)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
list(FILTER sources EXCLUDE REGEX "/(module|kernel_table)\\.cc$")
add_library(cpu_common OBJECT ${sources})
find_package(Threads REQUIRED)
target_link_libraries(cpu_common PUBLIC ffi_shared Threads::Threads)

add_kernel_module(cpu module.cc)
add_executable(cpu_without_xla EXCLUDE_FROM_ALL
  ${PROJECT_SOURCE_DIR}/tests/cpu_without_xla.cc ${PROJECT_SOURCE_DIR}/tests/cpu_quantized.cc)

function(link_into_module_and_test objects)
  target_link_libraries(cpu_module PRIVATE ${objects})
  target_link_libraries(cpu_without_xla PRIVATE ${objects})
endfunction()

link_into_module_and_test(cpu_common)

# add_instruction_set(NAME VECTOR_BYTES REGISTER_COUNT FLAGS...). instruction_sets.cc tests for the same features.
# The linker keeps the first copy of a shared inline function, so the set with the fewest features must come first.
function(add_instruction_set name vector_bytes register_count)
  add_library(${name} OBJECT kernel_table.cc)
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/ffi)
  target_compile_definitions(${name} PRIVATE
    JAXGEMM_ISA=${name} JAXGEMM_VECTOR_BYTES=${vector_bytes} JAXGEMM_REGISTER_COUNT=${register_count}
    JAXGEMM_BF16_PAIRS=$<STREQUAL:${name},avx512_bf16>)
  # The loops are vectorised by hand. GCC's predictive commoning would keep loads in registers that the accumulators need.
  target_compile_options(${name} PRIVATE -ffp-contract=fast -fno-tree-vectorize ${warning_flags} ${ARGN}
    $<$<CXX_COMPILER_ID:GNU>:-fno-predictive-commoning>)
  link_into_module_and_test(${name})
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64)$")
  set(avx2_flags -mavx2 -mfma -mf16c)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512vl -mavx512bw -mavx512dq)
  set(avx512_bf16_flags ${avx512_flags} -mavx512bf16)
  set(baseline_register_count 16)
  if(JAXGEMM_EMULATE)
    set(baseline_register_count 32)
    set(avx512_flags ${avx2_flags} -Wno-psabi)
    set(avx512_bf16_flags ${avx512_flags})
  endif()
  add_instruction_set(baseline 16 ${baseline_register_count})
  add_instruction_set(avx2 32 16 ${avx2_flags})
  add_instruction_set(avx512 64 32 ${avx512_flags})
  add_instruction_set(avx512_bf16 64 32 ${avx512_bf16_flags})
  target_compile_definitions(cpu_common PRIVATE JAXGEMM_X86=1 JAXGEMM_EMULATE=$<BOOL:${JAXGEMM_EMULATE}>)
else()
  add_instruction_set(baseline 16 32)
  target_compile_definitions(cpu_common PRIVATE JAXGEMM_X86=0)
endif()
