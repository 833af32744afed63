import os
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def built_programs(monkeypatch):
    """CTest says which build to test."""
    programs = Path(os.environ["FSDP_BUILD_DIR"]) / "bin"
    monkeypatch.setenv("PATH", str(programs), prepend=os.pathsep)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
