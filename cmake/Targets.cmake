# Helpers for this project's own targets. Nothing here reaches a user's.

include(FetchContent)

function(fsdp_set_options target)
  target_compile_features(${target} PRIVATE cxx_std_20)
  target_compile_options(${target} PRIVATE -Wall -Wextra $<$<BOOL:${FSDP_WERROR}>:-Werror>)
  # fmt is used as LibTorch ships it: headers only.
  target_compile_definitions(${target} PRIVATE FMT_HEADER_ONLY)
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

if(FSDP_BUILD_TOOLS OR FSDP_BUILD_EXAMPLES OR FSDP_BUILD_TESTS)
  fsdp_need(CLI11 2 CLIUtils/CLI11 v2.5.0)
endif()
if(FSDP_BUILD_TESTS)
  fsdp_need(Catch2 3 catchorg/Catch2 v3.8.1)
endif()
