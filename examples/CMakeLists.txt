# Plain LibTorch: it doesn't link libfsdp. The other examples share its precompiled header.
add_library(gpt_model STATIC gpt/model.cpp)
fsdp_set_options(gpt_model)
target_include_directories(gpt_model PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(gpt_model PUBLIC fsdp::torch)
target_precompile_headers(gpt_model PRIVATE <torch/torch.h> <fmt/format.h>)

function(set_example_options target)
  fsdp_set_options(${target})
  target_include_directories(${target} PRIVATE ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  target_precompile_headers(${target} REUSE_FROM gpt_model)
endfunction()

add_executable(minimal minimal.cpp)
set_example_options(minimal)
target_link_libraries(minimal PRIVATE fsdp::fsdp)

add_executable(train-gpt gpt/train.cpp gpt/options.cpp gpt/text.cpp)
set_example_options(train-gpt)
target_compile_definitions(train-gpt PRIVATE GPT_DEFAULT_TEXT="${PROJECT_SOURCE_DIR}")
target_link_libraries(train-gpt PRIVATE fsdp::fsdp gpt_model CLI11::CLI11)
fsdp_compile_in_batches(train-gpt 16)

add_executable(train-llama llama/config.cpp llama/model.cpp llama/options.cpp llama/tokens.cpp
                           llama/train.cpp)
set_example_options(train-llama)
target_link_libraries(train-llama PRIVATE fsdp::fsdp CLI11::CLI11 nlohmann_json::nlohmann_json)
fsdp_compile_in_batches(train-llama 16)

find_package(PNG QUIET)
find_package(JPEG QUIET)
if(NOT PNG_FOUND OR NOT JPEG_FOUND)
  message(STATUS "libfsdp: the GAN example is left out, since it needs libpng and libjpeg")
  return()
endif()

# Plain LibTorch too, as is gan-plain.
add_library(gan_parts OBJECT gan/codecs.cpp gan/images.cpp gan/main.cpp gan/models.cpp)
set_example_options(gan_parts)
target_link_libraries(gan_parts PUBLIC fsdp::torch PRIVATE CLI11::CLI11 PNG::PNG JPEG::JPEG)
fsdp_compile_in_batches(gan_parts 16)
foreach(form plain sharded)
  add_executable(gan-${form} gan/${form}.cpp)
  set_example_options(gan-${form})
  target_link_libraries(gan-${form} PRIVATE gan_parts)
endforeach()
target_link_libraries(gan-sharded PRIVATE fsdp::fsdp)
