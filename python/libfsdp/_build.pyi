# CMake writes the module.
VERSION: str
TORCH_VERSION: str
MANAGED_MODULE: str
USE_ORIG_PARAMS: str
