add_executable(minimal minimal.cpp)
fsdp_set_options(minimal)
target_link_libraries(minimal PRIVATE fsdp::fsdp)

# Plain LibTorch: it doesn't link libfsdp.
add_library(gpt_model STATIC gpt/model.cpp)
fsdp_set_options(gpt_model)
target_include_directories(gpt_model PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(gpt_model PUBLIC fsdp::torch)

add_executable(train-gpt gpt/train.cpp gpt/options.cpp gpt/text.cpp)
fsdp_set_options(train-gpt)
target_compile_definitions(train-gpt PRIVATE GPT_DEFAULT_TEXT="${PROJECT_SOURCE_DIR}")
target_link_libraries(train-gpt PRIVATE fsdp::fsdp gpt_model CLI11::CLI11)
