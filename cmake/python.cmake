# Requires a C++ compiler and Python's headers, and defines find_python_package_dir.
include_guard()

include(${CMAKE_CURRENT_LIST_DIR}/host_toolchain.cmake)
if(host_unavailable_reason)
  message(FATAL_ERROR "The kernels cannot be built, because ${host_unavailable_reason}. "
                      "With JAXGEMM_CPU=OFF and JAXGEMM_CUDA=OFF, the reference installs alone.")
endif()

function(find_python_package_dir package result)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; print(list(u.find_spec('${package}').submodule_search_locations)[0])"
    OUTPUT_VARIABLE directory OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(NOT directory)
    message(FATAL_ERROR "The kernels need the Python package ${package}: see build_backend/jaxgemm_backend.py. "
                        "With JAXGEMM_CPU=OFF and JAXGEMM_CUDA=OFF, the reference installs alone.")
  endif()
  set(${result} ${directory} PARENT_SCOPE)
endfunction()
