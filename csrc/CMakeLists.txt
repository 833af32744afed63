# Shared, because a process can register the dispatcher's fallback only once.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/csrc/(compat/(no_)?nccl|python/[^/]*)\\.cpp$")
add_library(fsdp SHARED ${sources})
add_library(fsdp::fsdp ALIAS fsdp)
fsdp_set_options(fsdp)
target_compile_features(fsdp PUBLIC cxx_std_20)
target_include_directories(fsdp
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
         $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>
  PRIVATE ${CMAKE_CURRENT_SOURCE_DIR} compat/gloo_stubs)
target_link_libraries(fsdp PUBLIC fsdp::torch PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>
                      ${CMAKE_DL_LIBS})
# Ahead of LibTorch, however a program orders its libraries: see api/interposed.cpp.
set_property(TARGET fsdp PROPERTY INTERFACE_LINK_LIBRARIES_DIRECT fsdp::fsdp)
target_include_directories(fsdp SYSTEM PRIVATE ${FSDP_XXHASH_INCLUDE_DIR})
target_link_options(fsdp PRIVATE LINKER:--no-undefined)
# Or the library would call a program's copies of inline functions, which may be unoptimized.
set_target_properties(fsdp PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON VISIBILITY_INLINES_HIDDEN ON)

set(torch_cuda_definitions "")
if(TARGET torch_cuda)
  get_target_property(torch_cuda_definitions torch_cuda INTERFACE_COMPILE_DEFINITIONS)
endif()
if("USE_C10D_NCCL" IN_LIST torch_cuda_definitions)
  # The size of the group's options depends on NCCL's version, so LibTorch's own copy comes first:
  # pip puts it beside the torch package, conda in the prefix.
  find_path(FSDP_NCCL_INCLUDE_DIR nccl.h REQUIRED NO_CMAKE_PATH
            HINTS ${FSDP_TORCH_PREFIX}/../nvidia/nccl/include ${FSDP_TORCH_PREFIX}/include
                  ${CUDAToolkit_INCLUDE_DIRS})
  target_sources(fsdp PRIVATE compat/nccl.cpp)
  set_source_files_properties(compat/nccl.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON
                              INCLUDE_DIRECTORIES ${FSDP_NCCL_INCLUDE_DIR})
else()
  target_sources(fsdp PRIVATE ${CMAKE_CURRENT_SOURCE_DIR}/compat/no_nccl.cpp)
endif()

target_precompile_headers(fsdp PRIVATE <torch/nn/module.h> <fmt/format.h>
  <ATen/core/dispatch/Dispatcher.h> <torch/csrc/distributed/c10d/Backend.hpp>
  <torch/optim/optimizer.h> <torch/serialize/archive.h>)
# ccache can go by this in place of the compiled header, which differs from folder to folder.
get_target_property(precompiled fsdp PRECOMPILE_HEADERS)
file(TIMESTAMP ${Torch_DIR} installed)
file(CONFIGURE OUTPUT CMakeFiles/fsdp.dir/cmake_pch.hxx.gch.sum
     CONTENT "${FSDP_TORCH_PREFIX} ${installed} ${precompiled}")
file(GLOB without_torch layout/*.cpp schedule/*.cpp comm/bootstrap/launch_env.cpp comm/shm/sum.cpp)
set_source_files_properties(${without_torch} compat/leaves.cpp
                            PROPERTIES SKIP_PRECOMPILE_HEADERS ON SKIP_UNITY_BUILD_INCLUSION ON)
set_source_files_properties(comm/shm/sum.cpp PROPERTIES COMPILE_OPTIONS -O3)
fsdp_compile_in_batches(fsdp 16)

install(TARGETS fsdp EXPORT fsdpTargets)
