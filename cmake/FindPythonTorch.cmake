# The extension must link the very LibTorch that its Python imports.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/python/libfsdp/_torch_install.py folder
                OUTPUT_VARIABLE torch_package OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
file(REAL_PATH ${torch_package}/share/cmake/Torch torch_of_python)
if(Torch_DIR)
  file(REAL_PATH ${Torch_DIR} torch_asked_for)
  if(NOT torch_asked_for STREQUAL torch_of_python)
    message(FATAL_ERROR "Torch_DIR is ${Torch_DIR}, but ${Python_EXECUTABLE} imports ${torch_package}.")
  endif()
endif()
set(Torch_DIR ${torch_of_python} CACHE PATH "The folder that holds TorchConfig.cmake" FORCE)
