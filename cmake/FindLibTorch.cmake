# Defines fsdp::torch: LibTorch with all that a program needs to link it. The installed package
# includes this file too.

set(FSDP_TORCH_OLDEST 2.11)
set(FSDP_TORCH_NEWEST 2.16)

find_path(Torch_DIR TorchConfig.cmake PATH_SUFFIXES share/cmake/Torch Torch)
if(NOT EXISTS "${Torch_DIR}/TorchConfig.cmake")
  message(FATAL_ERROR "LibTorch was not found. Add its folder to CMAKE_PREFIX_PATH.")
endif()
get_filename_component(FSDP_TORCH_PREFIX "${Torch_DIR}" REALPATH)
get_filename_component(FSDP_TORCH_PREFIX "${FSDP_TORCH_PREFIX}/../../.." ABSOLUTE)

file(STRINGS "${Torch_DIR}/TorchConfigVersion.cmake" FSDP_TORCH_RELEASE LIMIT_COUNT 1
     REGEX "PACKAGE_VERSION \"")
string(REGEX MATCH "[0-9]+\\.[0-9]+" FSDP_TORCH_RELEASE "${FSDP_TORCH_RELEASE}")
if(FSDP_TORCH_RELEASE VERSION_LESS FSDP_TORCH_OLDEST
   OR (FSDP_TORCH_RELEASE VERSION_GREATER FSDP_TORCH_NEWEST AND NOT FSDP_ALLOW_NEWER_TORCH))
  message(FATAL_ERROR
    "libfsdp supports LibTorch ${FSDP_TORCH_OLDEST} to ${FSDP_TORCH_NEWEST}, but ${Torch_DIR} is "
    "${FSDP_TORCH_RELEASE}. To try a newer one, set FSDP_ALLOW_NEWER_TORCH=ON and run the tests.")
endif()

if(TARGET fsdp::torch)
  return()
endif()
add_library(fsdp::torch INTERFACE IMPORTED)

# A CUDA LibTorch, such as pip's, can't be configured without the CUDA Toolkit. Its CPU half can.
if(NOT DEFINED FSDP_CUDA AND EXISTS "${FSDP_TORCH_PREFIX}/lib/libtorch_cuda.so")
  find_package(CUDAToolkit QUIET)
  set(FSDP_CUDA ${CUDAToolkit_FOUND})
endif()
if(NOT FSDP_CUDA AND EXISTS "${FSDP_TORCH_PREFIX}/lib/libtorch_cuda.so")
  message(STATUS "libfsdp: without the CUDA Toolkit, only the CPU half of LibTorch is used")
  target_include_directories(fsdp::torch INTERFACE "${FSDP_TORCH_PREFIX}/include"
                             "${FSDP_TORCH_PREFIX}/include/torch/csrc/api/include")
  target_compile_definitions(fsdp::torch INTERFACE USE_DISTRIBUTED USE_C10D_GLOO)
  target_link_libraries(fsdp::torch INTERFACE "${FSDP_TORCH_PREFIX}/lib/libtorch_cpu.so"
                        "${FSDP_TORCH_PREFIX}/lib/libc10.so")
else()
  if(FSDP_CUDA AND NOT CMAKE_CUDA_COMPILER AND CUDAToolkit_NVCC_EXECUTABLE)
    set(CMAKE_CUDA_COMPILER "${CUDAToolkit_NVCC_EXECUTABLE}")
  endif()
  # LibTorch looks for its own dependencies, such as conda's protobuf, under its prefix.
  list(APPEND CMAKE_PREFIX_PATH "${FSDP_TORCH_PREFIX}")
  find_package(Torch REQUIRED)
  list(POP_BACK CMAKE_PREFIX_PATH)
  target_link_libraries(fsdp::torch INTERFACE ${TORCH_LIBRARIES})
  # pip's LibTorch runs with the NCCL beside it. The linker would look at the Toolkit's, if older.
  if(EXISTS "${FSDP_TORCH_PREFIX}/../nvidia/nccl/lib")
    target_link_options(fsdp::torch INTERFACE "LINKER:-rpath-link,${FSDP_TORCH_PREFIX}/../nvidia/nccl/lib")
  endif()
endif()

# conda's LibTorch needs the newer libstdc++ that lies beside it, also at link time.
if(EXISTS "${FSDP_TORCH_PREFIX}/lib/libstdc++.so.6")
  target_link_libraries(fsdp::torch INTERFACE "${FSDP_TORCH_PREFIX}/lib/libstdc++.so.6")
endif()
