# Defines add_kernel_module, and the library that every back end's module shares.
include_guard()
include(${CMAKE_CURRENT_LIST_DIR}/python.cmake)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_python_package_dir(nanobind nanobind_dir)
find_python_package_dir(jaxlib jaxlib_dir)
find_package(nanobind CONFIG REQUIRED PATHS ${nanobind_dir}/cmake NO_DEFAULT_PATH)

set(JAXGEMM_WARNINGS "" CACHE STRING "Warning flags for our own C++; nanobind is built without them")
separate_arguments(warning_flags UNIX_COMMAND "${JAXGEMM_WARNINGS}")

file(GLOB shared_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/ffi/problem/*.cc ${PROJECT_SOURCE_DIR}/ffi/xla/*.cc)
add_library(ffi_shared STATIC ${shared_sources})
target_include_directories(ffi_shared PUBLIC ${PROJECT_SOURCE_DIR}/ffi)
target_include_directories(ffi_shared SYSTEM PUBLIC ${jaxlib_dir}/include)
target_compile_options(ffi_shared PUBLIC "$<$<COMPILE_LANGUAGE:CXX>:${warning_flags}>")

# add_kernel_module(NAME SOURCES...) builds jaxgemm_kernels.NAME as the target NAME_module. That is a namespace package
# beside jaxgemm, so that a clone's source directory does not hide it. The build directory can go on PYTHONPATH as it is.
function(add_kernel_module name)
  nanobind_add_module(${name}_module STABLE_ABI NOMINSIZE ${ARGN})
  target_link_libraries(${name}_module PRIVATE ffi_shared)
  set_target_properties(${name}_module PROPERTIES
    OUTPUT_NAME ${name}
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/jaxgemm_kernels)
  install(TARGETS ${name}_module LIBRARY DESTINATION jaxgemm_kernels)
endfunction()
