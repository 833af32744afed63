# Helpers for this project's own targets. Nothing here reaches a user's.

include(FetchContent)

function(fsdp_set_options target)
  target_compile_features(${target} PRIVATE cxx_std_20)
  target_compile_options(${target} PRIVATE -Wall -Wextra $<$<BOOL:${FSDP_WERROR}>:-Werror>)
  # fmt is used as LibTorch ships it: headers only.
  target_compile_definitions(${target} PRIVATE FMT_HEADER_ONLY)
endfunction()

# Even with a precompiled header, each file that includes LibTorch costs over ten seconds before its
# first line. So neighbouring files compile together, that many at a time.
function(fsdp_compile_in_batches target size)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${FSDP_UNITY_BUILD} UNITY_BUILD_BATCH_SIZE ${size})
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
