# Makes find_package(fsdp) work, from an installation and from the build folder.

include(CMakePackageConfigHelpers)

set(FSDP_CONFIG_DIR ${CMAKE_INSTALL_LIBDIR}/cmake/fsdp)
set(FSDP_BUILD_CONFIG_DIR ${PROJECT_BINARY_DIR}/lib/cmake/fsdp)

configure_file(cmake/fsdpConfig.cmake.in ${FSDP_BUILD_CONFIG_DIR}/fsdpConfig.cmake @ONLY)
configure_file(cmake/FindLibTorch.cmake ${FSDP_BUILD_CONFIG_DIR}/FindLibTorch.cmake COPYONLY)
write_basic_package_version_file(${FSDP_BUILD_CONFIG_DIR}/fsdpConfigVersion.cmake
                                 COMPATIBILITY AnyNewerVersion)
export(EXPORT fsdpTargets NAMESPACE fsdp:: FILE ${FSDP_BUILD_CONFIG_DIR}/fsdpTargets.cmake)

install(DIRECTORY include/fsdp TYPE INCLUDE)
install(EXPORT fsdpTargets NAMESPACE fsdp:: DESTINATION ${FSDP_CONFIG_DIR})
install(FILES ${FSDP_BUILD_CONFIG_DIR}/fsdpConfig.cmake
              ${FSDP_BUILD_CONFIG_DIR}/fsdpConfigVersion.cmake cmake/FindLibTorch.cmake
        DESTINATION ${FSDP_CONFIG_DIR})
