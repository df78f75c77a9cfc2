# Sets CMAKE_CUDA_COMPILER, unless the kernels are not to be built, and CMAKE_CUDA_ARCHITECTURES.

if(DEFINED ENV{CUDACXX})
  find_program(nvcc "$ENV{CUDACXX}" NO_CACHE REQUIRED)
else()
  find_program(nvcc nvcc PATHS ENV PATH NO_DEFAULT_PATH NO_CACHE)
endif()
if(JAXGEMM_CUDA STREQUAL "OFF" OR (JAXGEMM_CUDA STREQUAL "AUTO" AND NOT nvcc))
  unset(CMAKE_CUDA_COMPILER CACHE)
  return()
endif()

include(${CMAKE_CURRENT_LIST_DIR}/python.cmake)
if(NOT nvcc)
  python_package_dir(nvidia.cu13 toolkit_dir)
  set(nvcc ${toolkit_dir}/bin/nvcc)
  set(ENV{CUDAFLAGS} "$ENV{CUDAFLAGS} -L${toolkit_dir}/lib")  # the wheels' nvcc looks in lib64
endif()
set(CMAKE_CUDA_COMPILER ${nvcc})

if(NOT CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES "$ENV{CUDAARCHS}")
endif()
if(CMAKE_CUDA_ARCHITECTURES MATCHES "^(native)?$")
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader OUTPUT_VARIABLE report RESULT_VARIABLE failed ERROR_QUIET)
  string(REPLACE "." "" report "${report}")
  string(REGEX MATCHALL "[0-9]+" CMAKE_CUDA_ARCHITECTURES "${report}")
  list(REMOVE_DUPLICATES CMAKE_CUDA_ARCHITECTURES)
  if(failed OR NOT CMAKE_CUDA_ARCHITECTURES)
    set(CMAKE_CUDA_ARCHITECTURES 75 80 90)  # later GPUs compile the PTX of sm_80
  endif()
endif()
list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE "^90($|-)" "90a\\1")
