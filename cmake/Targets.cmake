# Helpers for this project's own targets. Nothing here reaches a user's.

include(FetchContent)

function(fsdp_set_options target)
  target_compile_features(${target} PRIVATE cxx_std_20)
  target_compile_options(${target} PRIVATE -Wall -Wextra $<$<BOOL:${FSDP_WERROR}>:-Werror>)
  # fmt is used as LibTorch ships it: headers only.
  target_compile_definitions(${target} PRIVATE FMT_HEADER_ONLY)
endfunction()

# Even with a precompiled header, each file that includes LibTorch costs seconds before its first
# line. So the files of a folder compile as one, or as a few groups if there are many.
function(fsdp_compile_by_folder target)
  if(NOT FSDP_UNITY_BUILD)
    return()
  endif()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    get_source_file_property(apart ${source} SKIP_PRECOMPILE_HEADERS)
    if(NOT apart)
      cmake_path(GET source PARENT_PATH folder)
      cmake_path(GET folder FILENAME folder)
      math(EXPR seen_${folder} "${seen_${folder}} + 1")
      math(EXPR group "${seen_${folder}} / 8")
      set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder}${group})
    endif()
  endforeach()
endfunction()

# Uses an installed copy if there is one, and downloads the release otherwise.
macro(fsdp_need name version repository tag)
  find_package(${name} ${version} CONFIG QUIET)
  if(NOT ${name}_FOUND)
    message(STATUS "${name} ${version} is not installed; downloading ${tag}")
    FetchContent_Declare(${name} SYSTEM GIT_SHALLOW ON GIT_TAG ${tag}
                         GIT_REPOSITORY https://github.com/${repository}.git)
    FetchContent_MakeAvailable(${name})
  endif()
endmacro()

# Both are headers, which users of the library don't need.
fsdp_need(nlohmann_json 3.11 nlohmann/json v3.12.0)
find_path(FSDP_XXHASH_INCLUDE_DIR xxhash.h)
if(NOT FSDP_XXHASH_INCLUDE_DIR)
  message(STATUS "xxHash is not installed; downloading v0.8.3")
  FetchContent_Declare(xxhash GIT_SHALLOW ON GIT_TAG v0.8.3
                       GIT_REPOSITORY https://github.com/Cyan4973/xxHash.git)
  FetchContent_MakeAvailable(xxhash)
  set(FSDP_XXHASH_INCLUDE_DIR ${xxhash_SOURCE_DIR})
endif()

if(FSDP_BUILD_TOOLS OR FSDP_BUILD_EXAMPLES OR FSDP_BUILD_TESTS)
  fsdp_need(CLI11 2 CLIUtils/CLI11 v2.5.0)
endif()
if(FSDP_BUILD_TESTS)
  fsdp_need(Catch2 3 catchorg/Catch2 v3.8.1)
endif()
