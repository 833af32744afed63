"""This process imports the frameworks once, and `jobs.py` forks the ranks of every job from it."""

import os

import pytest

# Before torch is imported. A pool of threads would not survive the fork.
os.environ |= {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}

pytest.register_assert_rewrite("jobs")
