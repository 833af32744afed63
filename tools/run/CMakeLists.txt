add_executable(fsdp-run main.cpp ranks.cpp)
fsdp_set_options(fsdp-run)
target_link_libraries(fsdp-run PRIVATE CLI11::CLI11)
install(TARGETS fsdp-run)
