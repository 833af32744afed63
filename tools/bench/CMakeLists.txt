# Beside the programs, where the Python worker finds it on PATH.
add_library(bench-link SHARED link.cpp)
fsdp_set_options(bench-link)
target_compile_options(bench-link PRIVATE -O0)
target_include_directories(bench-link PRIVATE stubs)
target_link_libraries(bench-link PUBLIC fsdp::torch)
set_target_properties(bench-link PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

add_executable(bench-worker worker.cpp)
set_example_options(bench-worker)
target_link_libraries(bench-worker PRIVATE fsdp::fsdp gpt_model bench-link)
