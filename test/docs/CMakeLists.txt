# The code in README.md and docs/. The build compiles its C++ blocks, and the test `docs` checks the
# other blocks and the links.

find_program(FSDP_DOCS_EXTRACTOR python3 REQUIRED DOC "Runs test/docs/extract.py")
file(GLOB pages CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/README.md ${PROJECT_SOURCE_DIR}/docs/*.md)
set(extracted model.h plain.cpp sharded.cpp fragments.cpp)
list(TRANSFORM extracted PREPEND ${CMAKE_CURRENT_BINARY_DIR}/)
add_custom_command(OUTPUT ${extracted} DEPENDS extract.py pages.py ${pages} VERBATIM
  COMMAND ${FSDP_DOCS_EXTRACTOR} -B ${CMAKE_CURRENT_SOURCE_DIR}/extract.py ${CMAKE_CURRENT_BINARY_DIR})
add_custom_target(docs-sources DEPENDS ${extracted})

add_library(docs-fragments OBJECT ${CMAKE_CURRENT_BINARY_DIR}/fragments.cpp)
target_include_directories(docs-fragments PRIVATE .)
add_executable(guide-plain ${CMAKE_CURRENT_BINARY_DIR}/plain.cpp)
add_executable(guide-sharded ${CMAKE_CURRENT_BINARY_DIR}/sharded.cpp)
foreach(target docs-fragments guide-plain guide-sharded)
  add_dependencies(${target} docs-sources)
  fsdp_set_options(${target})
  target_link_libraries(${target} PRIVATE test_options)
  target_precompile_headers(${target} REUSE_FROM rank-tests)
endforeach()

# `pytest` and `environment` come from the folder above.
add_test(NAME docs COMMAND ${pytest} ${CMAKE_CURRENT_SOURCE_DIR}
         -o pythonpath=${PROJECT_SOURCE_DIR}/test/programs)
set(paths PYTHONPATH=path_list_prepend:${PROJECT_BINARY_DIR}/python
          PATH=path_list_prepend:${PROJECT_BINARY_DIR}/bin)
if(FSDP_BUILD_PYTHON)
  list(APPEND environment FSDP_DOCS_PYTHON=${Python_EXECUTABLE})
endif()
set_tests_properties(docs PROPERTIES
  ENVIRONMENT "${environment}" ENVIRONMENT_MODIFICATION "${paths}" TIMEOUT 1500)
