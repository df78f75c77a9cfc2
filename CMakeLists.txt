cmake_minimum_required(VERSION 3.24...4.1)
project(jaxgemm LANGUAGES NONE)

set(JAXGEMM_CPU AUTO CACHE STRING "Build the CPU kernels: AUTO (if there is a C++ compiler), ON or OFF")
set(JAXGEMM_CUDA AUTO CACHE STRING "Build the CUDA kernels: AUTO (if there is an nvcc), ON or OFF")
foreach(setting JAXGEMM_CPU JAXGEMM_CUDA)
  if(NOT ${setting} MATCHES "^(AUTO|ON|OFF)$")
    message(FATAL_ERROR "${setting} must be AUTO, ON or OFF, not '${${setting}}'")
  endif()
endforeach()

include(cmake/cpu_toolchain.cmake)
if(cpu_unavailable_reason)
  message(STATUS "jaxgemm: building without CPU kernels, because ${cpu_unavailable_reason}")
else()
  include(cmake/kernel_module.cmake)
  add_subdirectory(ffi/cpu)
endif()

include(cmake/cuda_toolchain.cmake)
if(cuda_unavailable_reason)
  message(STATUS "jaxgemm: building without CUDA kernels, because ${cuda_unavailable_reason}")
else()
  include(cmake/kernel_module.cmake)
  enable_language(CUDA)
  add_subdirectory(ffi/cuda)
endif()

configure_file(cmake/build_record.py.in jaxgemm_kernels/build_record.py @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/jaxgemm_kernels/build_record.py DESTINATION jaxgemm_kernels)

# A notebook that installs a wheel has no clone to take its model from.
install(FILES examples/granite.py examples/granite_checkpoint.py DESTINATION jaxgemm_examples)
