# Queries the version and the supported targets of an nvcc.
include_guard()

function(get_nvcc_major_version nvcc result)
  execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE banner ERROR_VARIABLE banner)
  if(NOT banner MATCHES "release ([0-9]+)")
    message(FATAL_ERROR "${nvcc} is not a working nvcc: its --version names no release. Set CUDACXX to a CUDA toolkit's "
                        "nvcc. JAXGEMM_CUDA=OFF installs without the CUDA kernels.\n${banner}")
  endif()
  set(${result} ${CMAKE_MATCH_1} PARENT_SCOPE)
endfunction()

# Sets `result` to the targets, from 75 on, that both nvcc and the kernels know.
function(get_usable_targets nvcc result)
  execute_process(COMMAND ${nvcc} --list-gpu-code OUTPUT_VARIABLE listing COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL "[0-9]+" known "${listing}")
  set(usable "")
  foreach(target IN LISTS known)
    if(target GREATER_EQUAL 75)
      list(APPEND usable ${target})
    endif()
  endforeach()
  set(${result} "${usable}" PARENT_SCOPE)
endfunction()

# CMake's own error for a bad target says only that nvcc is broken.
function(require_usable_targets nvcc targets)
  get_usable_targets(${nvcc} usable)
  foreach(target IN LISTS targets)
    string(REGEX REPLACE "^([0-9]+)[af]?(-real|-virtual)?$" "\\1" number "${target}")
    if(NOT number IN_LIST usable)
      list(JOIN usable ", " choices)
      message(FATAL_ERROR "CUDAARCHS names '${target}', but this nvcc builds the kernels for ${choices}. Join some with "
                          "semicolons, as in CUDAARCHS='80;90', or unset it to build for this machine's GPUs.")
    endif()
  endforeach()
endfunction()
