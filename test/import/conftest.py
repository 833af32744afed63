import os
import sys
import types

import pytest
import torch

# `tools/dev` keeps torchvision and timm in a folder of their own.
sys.path += os.environ.get("FSDP_TEST_VISION", "").split(os.pathsep)
# That module needs torchvision's compiled operators, which fit only one build of torch.
sys.modules["torchvision._meta_registrations"] = types.ModuleType("unused")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.set_num_threads(1)
