add_executable(fsdp-ckpt main.cpp commands.cpp)
fsdp_set_options(fsdp-ckpt)
target_include_directories(fsdp-ckpt PRIVATE ${PROJECT_SOURCE_DIR}/csrc)
target_link_libraries(fsdp-ckpt PRIVATE fsdp::fsdp CLI11::CLI11 nlohmann_json::nlohmann_json)
set_target_properties(fsdp-ckpt PROPERTIES INSTALL_RPATH "$ORIGIN/../${CMAKE_INSTALL_LIBDIR}"
                                           INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS fsdp-ckpt)
