import gc
import multiprocessing
import os
import random

import mxbridge  # noqa: F401  (makes MXNet importable)

# isort: split
import mxnet as mx
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
os.environ["MXNET_USE_OPERATOR_TUNING"] = "0"  # Timing the kernels slows each child's import.

# Datasets here hold lambdas, which only a fork can give to a worker. It is the default up to Python
# 3.13, and the other start methods have tests of their own.
multiprocessing.set_start_method("fork", force=True)


@pytest.fixture(autouse=True)
def _seeded():
    # A test's draws then don't depend on which tests ran before it.
    for generator in random, np.random, mx.random:
        generator.seed(0)


@pytest.fixture
def np_mode():
    mx.npx.set_np()
    yield
    mx.npx.reset_np()


@pytest.fixture(autouse=True, scope="session")
def _cheap_loaders():
    # Each Gluon loader runs a full collection as it is made; this keeps the imports out of it.
    gc.freeze()
