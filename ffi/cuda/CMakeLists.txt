# The module jaxgemm_kernels.cuda.

set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
find_python_package_dir(cutlass_library cutlass_dir)
include_directories(SYSTEM ${cutlass_dir}/source/include ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xptxas=-warn-spills>")

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc *.cu)
file(GLOB sm90_sources CONFIGURE_DEPENDS gemm/sm90/*.cu  gemm/quantized/wgmma.cu tma/*.cc)
list(REMOVE_ITEM sources ${sm90_sources})
add_kernel_module(cuda ${sources})

# The sm90 sources are built only for sm_90a. For any other target they compile, without a warning, to a trap.
set(sm90_targets ${CMAKE_CUDA_ARCHITECTURES})
list(FILTER sm90_targets INCLUDE REGEX "^90a")
if(sm90_targets)
  add_library(cuda_sm90 OBJECT ${sm90_sources})
  set_target_properties(cuda_sm90 PROPERTIES CUDA_ARCHITECTURES "${sm90_targets}")
  target_include_directories(cuda_sm90 PRIVATE ${PROJECT_SOURCE_DIR}/ffi)
  target_link_libraries(cuda_module PRIVATE cuda_sm90)
endif()

list(JOIN CMAKE_CUDA_ARCHITECTURES " " architecture_names)
target_compile_definitions(cuda_module PRIVATE JAXGEMM_SM90=$<BOOL:${sm90_targets}> JAXGEMM_ARCHITECTURES="${architecture_names}")
