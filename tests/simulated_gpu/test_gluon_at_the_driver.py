"""On MXNet's GPU build, a Gluon loop over sliced blocks stays within its limit."""

import gluon_jobs as jobs
import pytest


@pytest.mark.parametrize(
    ("name", "rows", "limit", "options"),
    [
        ("dense", 16384, 256, {"held_mib": 128}),
        ("convolutional", 256, 128, {"hybrid": False}),
        ("convolutional", 512, 128, {"amp": True}),
        ("recurrent", 512, 128, {}),
        ("twice", 16384, 128, {}),
        ("chain", 8192, 256, {"frozen": 16}),
        ("untraceable", 8192, 320, {}),
    ],
)
def test_training_and_validation_stay_within_the_limit(simulate, name, rows, limit, options):
    peak = simulate(jobs.loop, name, rows, limit << 20, settings={"count": 2}, **options)
    assert limit / 3 <= peak <= limit
