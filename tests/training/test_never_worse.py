"""If stock's run fits in a limit, ours runs within it too, with stock's numbers."""

import numpy as np
import pytest
from device_support import mx
from drawn_programs import recipes, run
from hypothesis import given, settings
from hypothesis import strategies as st

import mxbridge
from mxbridge.memory.meters import measured

# cpu(0) would also count the host's arrays.
CONTEXTS = [mx.cpu(1), mx.cpu(2)]


def stocks_run(recipe):
    def work(meter, _):
        before = meter.held()
        return run(mx.mod, CONTEXTS, {}, **recipe), meter.peak() - before

    return measured(mx.cpu(), work)


@pytest.mark.slow
@settings(max_examples=10)
@given(recipes, st.sampled_from([1, 0.4, 50]))
def test_a_limit_that_stock_fits_in_or_a_part_of_it_gives_stocks_numbers(recipe, part):
    expected, peak = stocks_run(recipe)
    found = run(mxbridge, CONTEXTS, {"memory_limit": int(peak * part)}, **recipe)
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected):
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-4)
