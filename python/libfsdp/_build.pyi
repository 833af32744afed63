# CMake writes the module.
VERSION: str
TORCH_VERSION: str
#: The name of the attribute that is True on each module whose parameters `fully_shard` has taken.
MANAGED_MODULE: str
#: The name of the attribute that tells Dynamo that such a module's parameters are not flattened.
USE_ORIG_PARAMS: str
