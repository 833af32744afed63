# The extension, and in python/ of the build folder, a package that can be imported from there.
set(package ${PROJECT_BINARY_DIR}/python/libfsdp)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
Python_add_library(fsdp-python MODULE WITH_SOABI ${sources})
fsdp_set_options(fsdp-python)
target_include_directories(fsdp-python PRIVATE ..)
target_link_libraries(fsdp-python PRIVATE fsdp::fsdp nlohmann_json::nlohmann_json
                      ${FSDP_TORCH_PREFIX}/lib/libtorch_python.so)
# Its time is all in the engine, and in the compiler.
target_compile_options(fsdp-python PRIVATE -O0)
set_target_properties(fsdp-python PROPERTIES
  OUTPUT_NAME _C LIBRARY_OUTPUT_DIRECTORY ${package} INSTALL_RPATH $ORIGIN/${CMAKE_INSTALL_LIBDIR}
  CXX_VISIBILITY_PRESET hidden UNITY_BUILD ${FSDP_UNITY_BUILD} UNITY_BUILD_BATCH_SIZE 0)

set(annotations ${PROJECT_SOURCE_DIR}/include/fsdp/annotations.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${annotations})
foreach(constant kManagedModule kUseOrigParams)
  file(STRINGS ${annotations} line REGEX " ${constant} = ")
  string(REGEX MATCH "\"[^\"]+\"" ${constant} "${line}")
endforeach()
execute_process(COMMAND_ERROR_IS_FATAL ANY OUTPUT_VARIABLE torch_version OUTPUT_STRIP_TRAILING_WHITESPACE
  COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/python/libfsdp/_torch_install.py version)
configure_file(_build.py.in ${package}/_build.py @ONLY)

if(SKBUILD)
  install(TARGETS fsdp-python DESTINATION .)
  install(FILES ${package}/_build.py DESTINATION .)
else()
  file(GLOB files CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/python/libfsdp/*.py)
  foreach(file IN LISTS files ITEMS ${PROJECT_SOURCE_DIR}/include ${PROJECT_BINARY_DIR}/lib)
    cmake_path(GET file FILENAME name)
    file(CREATE_LINK ${file} ${package}/${name} SYMBOLIC)
  endforeach()
endif()
