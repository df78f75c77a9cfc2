# Detects the targets of the local GPUs, and checks the driver's version.
include_guard()
include(${CMAKE_CURRENT_LIST_DIR}/nvcc.cmake)

# Sets `result` to a target for each GPU that the kernels can run on or, where there is no GPU at all, to those of a wheel.
function(detect_native_targets nvcc result)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE report RESULT_VARIABLE failed ERROR_QUIET)
  string(REPLACE "." "" report "${report}")
  string(REGEX MATCHALL "[0-9]+" gpus "${report}")
  if(failed OR NOT gpus)
    set(${result} 75 80 90 PARENT_SCOPE)  # later GPUs compile the PTX of sm_80
    return()
  endif()

  get_usable_targets(${nvcc} usable)
  set(targets "")
  foreach(gpu IN LISTS gpus)
    if(gpu LESS 75)
      message(STATUS "jaxgemm: not building for the sm_${gpu} GPU, since the kernels need sm_75 or later")
    elseif(gpu IN_LIST usable)
      list(APPEND targets ${gpu})
    else()
      message(STATUS "jaxgemm: this nvcc does not know sm_${gpu}, so the driver will compile the PTX of sm_80 for it")
      list(APPEND targets 80)
    endif()
  endforeach()
  list(REMOVE_DUPLICATES targets)
  set(${result} "${targets}" PARENT_SCOPE)
endfunction()

# The module holds its toolkit's runtime, which fails every call on a driver for an older major version.
function(require_driver_for toolkit_major)
  execute_process(COMMAND nvidia-smi OUTPUT_VARIABLE report ERROR_QUIET)
  if(NOT report MATCHES "CUDA[A-Z ]* Version *: *([0-9]+)")
    return()
  endif()
  set(driver_major ${CMAKE_MATCH_1})
  if(driver_major LESS toolkit_major)
    message(FATAL_ERROR
      "This nvcc is from CUDA ${toolkit_major}, but the NVIDIA driver runs only CUDA ${driver_major}, so every kernel "
      "would fail. Update the driver (CUDA 13 needs 580), or install a CUDA 12 toolkit and set CUDACXX to its nvcc: "
      "PyPI has none. To build for another machine, set CUDAARCHS. JAXGEMM_CUDA=OFF installs without the CUDA kernels.")
  endif()
endfunction()
