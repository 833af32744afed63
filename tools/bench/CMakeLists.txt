# Beside the programs, where the Python worker finds it on PATH.
add_library(bench-link SHARED link.cpp)
fsdp_set_options(bench-link)
target_compile_options(bench-link PRIVATE -O0)
target_include_directories(bench-link PRIVATE stubs)
target_link_libraries(bench-link PUBLIC fsdp::torch)
set_target_properties(bench-link PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

# LibTorch 2.16 has the header, but the group itself is in Python there.
file(STRINGS ${FSDP_TORCH_PREFIX}/include/torch/csrc/distributed/c10d/FakeProcessGroup.hpp
     fake_group REGEX "^class .*FakeProcessGroup")
if(fake_group)
  target_compile_definitions(bench-link PRIVATE BENCH_HAS_FAKE_GROUP)
endif()

add_executable(bench-worker worker.cpp)
set_example_options(bench-worker)
target_link_libraries(bench-worker PRIVATE fsdp::fsdp gpt_model bench-link)

add_executable(bench-llama llama_worker.cpp)
set_example_options(bench-llama)
target_link_libraries(bench-llama PRIVATE llama_parts)

# Only `tools/dev bench` builds these two.
add_executable(bench-scale EXCLUDE_FROM_ALL scale_worker.cpp)
add_executable(bench-simulation EXCLUDE_FROM_ALL simulation.cpp)
target_include_directories(bench-simulation PRIVATE ${PROJECT_SOURCE_DIR}/csrc)
target_link_libraries(bench-simulation PRIVATE nlohmann_json::nlohmann_json)
foreach(program bench-scale bench-simulation)
  set_example_options(${program})
  target_link_libraries(${program} PRIVATE fsdp::fsdp)
endforeach()
