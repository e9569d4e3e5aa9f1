import pytest
from simulator import job


@pytest.fixture(scope="session")
def simulate():
    """``simulate(function, *args, settings={...}, env={...}, **kwargs)``, in a fresh process.

    MXNet's pool, its temporary space and the CUDA contexts last as long as a process does, so tests
    that shared one would see each other's memory.
    """
    return job.call
