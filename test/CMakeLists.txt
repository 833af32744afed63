# Tests compile without optimization: their time is all in LibTorch, and in the compiler.
add_library(test_options INTERFACE)
target_include_directories(test_options INTERFACE . ${PROJECT_SOURCE_DIR}/csrc)
target_compile_options(test_options INTERFACE -O0)
target_compile_definitions(test_options INTERFACE FSDP_TEST_DIR="${CMAKE_CURRENT_SOURCE_DIR}")
# conda's Catch2 needs the libstdc++ that lies beside it.
if(EXISTS "${Catch2_DIR}/../../libstdc++.so.6" AND NOT EXISTS "${FSDP_TORCH_PREFIX}/lib/libstdc++.so.6")
  get_filename_component(libstdcxx "${Catch2_DIR}/../../libstdc++.so.6" ABSOLUTE)
  target_link_libraries(test_options INTERFACE ${libstdcxx})
endif()
target_link_libraries(test_options INTERFACE fsdp::fsdp Catch2::Catch2)

# Plain logic, in one process.
file(GLOB logic_tests CONFIGURE_DEPENDS layout/*.cpp schedule/*.cpp comm/health/*.cpp
     comm/bootstrap/launch_env_test.cpp)
add_executable(logic-tests ${logic_tests})
fsdp_set_options(logic-tests)
target_link_libraries(logic-tests PRIVATE test_options Catch2::Catch2WithMain)
set_source_files_properties(schedule/scheduler_test.cpp PROPERTIES COMPILE_OPTIONS -O2) # It simulates.
add_test(NAME logic COMMAND logic-tests)

add_executable(annotations-alone api/annotations_alone.cpp)
fsdp_set_options(annotations-alone)
target_compile_options(annotations-alone PRIVATE -O0)
target_include_directories(annotations-alone PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(annotations-alone PRIVATE fsdp::torch)
add_test(NAME annotations COMMAND annotations-alone)

add_subdirectory(device)

# Every rank runs the same cases in the same order. A file's cases have its name as their tag.
file(GLOB_RECURSE rank_tests CONFIGURE_DEPENDS *_test.cpp)
list(REMOVE_ITEM rank_tests ${logic_tests})
file(GLOB support CONFIGURE_DEPENDS support/*.cpp)
add_executable(rank-tests ${rank_tests} ${support})
fsdp_set_options(rank-tests)
target_link_libraries(rank-tests PRIVATE test_options test-device)
target_precompile_headers(rank-tests PRIVATE <torch/torch.h> <fmt/format.h>
  <torch/csrc/distributed/c10d/Backend.hpp> <catch2/catch_all.hpp>)
fsdp_compile_in_batches(rank-tests 9)

# These repeat other tests in another setting, or test the tools, and run only with `-C Full`.
foreach(name ranks-2 python-2 waits sim-jobs sim-bench)
  set(when_${name} CONFIGURATIONS Full)
endforeach()

function(add_rank_test name ranks backend)
  cmake_parse_arguments(PARSE_ARGV 3 arg "" "CASES" "ENVIRONMENT")
  add_test(NAME ${name} ${when_${name}} COMMAND fsdp-run -n ${ranks} $<TARGET_FILE:rank-tests> ${arg_CASES})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "FSDP_BACKEND=${backend};${arg_ENVIRONMENT}")
endfunction()

foreach(ranks 1 2 3 4)
  add_rank_test(ranks-${ranks} ${ranks} shm)
endforeach()
add_rank_test(meshes-8 8 shm CASES "[parallel],[slices],[device_mesh],[blocks]")
add_rank_test(operators-5 5 shm CASES "[random_operators]")
# LibTorch comes ahead of libfsdp, as after `dlopen`.
add_test(NAME link-order-3 COMMAND fsdp-run -n 3 env LD_PRELOAD=$<TARGET_FILE:torch_cpu>
         $<TARGET_FILE:rank-tests> "[reading],[writing],*whatever the link order")
set_tests_properties(link-order-3 PROPERTIES ENVIRONMENT FSDP_BACKEND=shm)
# Hosts of 3 ranks and of 2, with their ranks interleaved.
add_test(NAME hosts-5 COMMAND fsdp-run -n 5 sh -c "FSDP_HOST=$((RANK % 2)) exec \"$@\"" -
         $<TARGET_FILE:rank-tests>
         "[backend]~[one_host],[loop],[mesh],[collectives],[divergence],[comm-hooks],[in_memory]")
set_tests_properties(hosts-5 PROPERTIES ENVIRONMENT "FSDP_BACKEND=shm;GLOO_SOCKET_IFNAME=lo")
add_rank_test(gloo-3 3 gloo CASES "~[.]~[backend]")
# A file for each way in which the engine issues a collective.
add_rank_test(sim-null-work-3 3 nccl
              CASES "[ordering],[loop],[accumulation],[mesh],[collectives],[comm-hooks],[writes],[state_dict]"
              ENVIRONMENT FSDP_TEST_DEVICE=sim FSDP_TEST_NULL_WORK=1)
add_rank_test(fuzz 2 shm CASES "[fuzz]")

# Whole programs: the launchers, failing ranks, the examples and the installed package.
foreach(program probe saver crash)
  add_executable(${program} programs/${program}.cpp)
  fsdp_set_options(${program})
  target_link_libraries(${program} PRIVATE test_options ${CMAKE_DL_LIBS})
  target_precompile_headers(${program} REUSE_FROM rank-tests)
endforeach()
add_executable(importer import/importer.cpp)
fsdp_set_options(importer)
target_link_libraries(importer PRIVATE test_options)
target_precompile_headers(importer REUSE_FROM rank-tests)
set(pytest pytest -q -p no:cacheprovider)
add_test(NAME programs COMMAND ${pytest} ${CMAKE_CURRENT_SOURCE_DIR}/programs)
add_test(NAME waits ${when_waits} COMMAND ${pytest} ${CMAKE_CURRENT_SOURCE_DIR}/gpu/test_waits.py)
set(environment FSDP_BUILD_DIR=${PROJECT_BINARY_DIR} FSDP_PYTHON=${FSDP_PYTHON}
                FSDP_TORCH_DIR=${Torch_DIR} CUDA_VISIBLE_DEVICES= PYTHONDONTWRITEBYTECODE=1)
set_tests_properties(programs waits PROPERTIES ENVIRONMENT "${environment}")

if(FSDP_BUILD_PYTHON)
  set(pytest ${Python_EXECUTABLE} -m ${pytest})
  foreach(ranks 2 3)
    add_test(NAME python-${ranks} ${when_python-${ranks}}
             COMMAND fsdp-run -n ${ranks} ${pytest} --exitfirst ${CMAKE_CURRENT_SOURCE_DIR}/python/ranks)
  endforeach()
  add_test(NAME python-meshes-4 COMMAND fsdp-run -n 4 ${pytest} --exitfirst -k "mesh or divergence"
           ${CMAKE_CURRENT_SOURCE_DIR}/python/ranks/test_composable.py
           ${CMAKE_CURRENT_SOURCE_DIR}/python/ranks/test_controls.py
           ${CMAKE_CURRENT_SOURCE_DIR}/python/ranks/test_divergence.py
           ${CMAKE_CURRENT_SOURCE_DIR}/python/ranks/test_dtensor.py
           ${CMAKE_CURRENT_SOURCE_DIR}/python/ranks/test_parallel.py)
  add_test(NAME python-programs COMMAND ${pytest} ${CMAKE_CURRENT_SOURCE_DIR}/python
           --ignore ${CMAKE_CURRENT_SOURCE_DIR}/python/ranks
           --ignore ${CMAKE_CURRENT_SOURCE_DIR}/python/frameworks
           -o pythonpath=${CMAKE_CURRENT_SOURCE_DIR}/programs)
  add_test(NAME frameworks COMMAND ${pytest} ${CMAKE_CURRENT_SOURCE_DIR}/python/frameworks)
  add_test(NAME import COMMAND ${pytest} ${CMAKE_CURRENT_SOURCE_DIR}/import
           -o "pythonpath=${CMAKE_CURRENT_SOURCE_DIR}/programs ${CMAKE_CURRENT_SOURCE_DIR}/python")
  set(paths PYTHONPATH=path_list_prepend:${PROJECT_BINARY_DIR}/python
            PATH=path_list_prepend:${PROJECT_BINARY_DIR}/bin)
  set_tests_properties(programs python-2 python-3 python-meshes-4 python-programs frameworks import PROPERTIES
    ENVIRONMENT "${environment}" ENVIRONMENT_MODIFICATION "${paths}")
  set_property(TEST python-2 python-meshes-4 APPEND PROPERTY ENVIRONMENT FSDP_BACKEND=gloo)

  # The steps of `tools/dev gpu-check`, on the test device. The last two have one GPU for all ranks.
  foreach(step cpp-4 python-2 python-4 jobs bench)
    add_test(NAME sim-${step} ${when_sim-${step}}
             COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/tools/gpu/check.py --seconds 1400 ${step})
    set_tests_properties(sim-${step} PROPERTIES
      ENVIRONMENT "${environment};FSDP_TEST_DEVICE=sim" ENVIRONMENT_MODIFICATION "${paths}")
  endforeach()
  set_property(TEST sim-jobs sim-bench APPEND PROPERTY ENVIRONMENT FSDP_TEST_GPUS=1)

  # For the linter alone: the test builds it as a user would.
  add_library(own-extension OBJECT EXCLUDE_FROM_ALL python/extension.cpp)
  target_link_libraries(own-extension PRIVATE fsdp::fsdp Python::Module)
endif()

# Two tests run at a time, so the longest start first.
set_tests_properties(programs PROPERTIES COST 2)
if(FSDP_BUILD_PYTHON)
  set_tests_properties(sim-cpp-4 PROPERTIES COST 2)
  set_tests_properties(python-programs python-3 sim-python-2 PROPERTIES COST 1)
endif()
get_directory_property(tests TESTS)
list(REMOVE_ITEM tests fuzz) # A long run of it is asked for.
set_tests_properties(${tests} PROPERTIES TIMEOUT 1500)

add_subdirectory(docs)
