# Sets cpu_unavailable_reason to the reason why the CPU kernels will not be built, if there is one.

set(cpu_unavailable_reason "")
if(JAXGEMM_CPU STREQUAL "OFF")
  set(cpu_unavailable_reason "JAXGEMM_CPU was OFF")
  return()
endif()

include(${CMAKE_CURRENT_LIST_DIR}/host_toolchain.cmake)
# By CMake's name for the compiler: the first that knows AVX-512's bf16 instructions.
set(oldest_GNU 10)
set(oldest_Clang 9)
set(oldest "${oldest_${CMAKE_CXX_COMPILER_ID}}")
if(host_unavailable_reason)
  set(cpu_unavailable_reason "${host_unavailable_reason}")
elseif(WIN32 OR NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  set(cpu_unavailable_reason "they need GCC or Clang, on Linux or macOS")
elseif(oldest AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS oldest)
  set(compiler "${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
  set(cpu_unavailable_reason "the C++ compiler, ${compiler}, was too old (name version ${oldest} or later in CXX)")
endif()

if(cpu_unavailable_reason AND JAXGEMM_CPU STREQUAL "ON")
  message(FATAL_ERROR "The CPU kernels cannot be built, because ${cpu_unavailable_reason}. JAXGEMM_CPU=OFF installs without them.")
endif()
