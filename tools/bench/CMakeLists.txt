add_executable(bench-worker worker.cpp)
set_example_options(bench-worker)
target_link_libraries(bench-worker PRIVATE fsdp::fsdp gpt_model)
