cmake_minimum_required(VERSION 3.25)
project(consumer CXX)

find_package(fsdp REQUIRED)
add_executable(consumer ../../../examples/minimal.cpp)
target_link_libraries(consumer PRIVATE ${TORCH_LIBRARIES} fsdp::fsdp)
