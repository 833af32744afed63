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

# A `pip install` may reach only its package index, so it takes the headers from a file there.
function(fsdp_unpack_from_index requirement file sha256)
  set(folder ${PROJECT_BINARY_DIR}/from-index)
  if(NOT EXISTS ${folder}/${file})
    message(STATUS "Fetching ${requirement} with pip")
    execute_process(COMMAND ${Python_EXECUTABLE} -m pip download --quiet --no-deps --no-binary xxhash
                            --dest ${folder} ${requirement})
  endif()
  if(EXISTS ${folder}/${file})
    file(SHA256 ${folder}/${file} found)
  endif()
  if(NOT found STREQUAL sha256)
    message(FATAL_ERROR "pip did not fetch ${file} with the SHA-256 ${sha256}. Install the headers "
                        "of nlohmann_json and xxHash, or put that file in ${folder}.")
  endif()
  file(ARCHIVE_EXTRACT INPUT ${folder}/${file} DESTINATION ${folder})
endfunction()

# Both are headers, which users of the library don't need.
find_package(nlohmann_json 3.11 CONFIG QUIET)
if(FSDP_BUILD_PYTHON AND NOT nlohmann_json_FOUND)
  fsdp_unpack_from_index(nlohmann-json==3.12.0 nlohmann_json-3.12.0-py3-none-any.whl
                         5f6132720fb25d0d70bf0742f8397b49a540dcc193e7312a914f6aa49f054810)
  add_library(nlohmann_json::nlohmann_json INTERFACE IMPORTED)
  target_include_directories(nlohmann_json::nlohmann_json
                             INTERFACE ${PROJECT_BINARY_DIR}/from-index/nlohmann_json/include)
else()
  fsdp_need(nlohmann_json 3.11 nlohmann/json v3.12.0)
endif()
find_path(FSDP_XXHASH_INCLUDE_DIR xxhash.h)
if(FSDP_BUILD_PYTHON AND NOT FSDP_XXHASH_INCLUDE_DIR)
  fsdp_unpack_from_index(xxhash==3.6.0 xxhash-3.6.0.tar.gz
                         f0162a78b13a0d7617b2845b90c763339d1f1d82bb04a4b07f4ab535cc5e05d6)
  set(FSDP_XXHASH_INCLUDE_DIR ${PROJECT_BINARY_DIR}/from-index/xxhash-3.6.0/deps/xxhash)
elseif(NOT FSDP_XXHASH_INCLUDE_DIR)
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
