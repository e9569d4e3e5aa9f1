"""Drawn programs take no more of a GPU than they do in stock, and no more than their limit."""

import drawn_programs
import pytest
from hypothesis import example, given, settings
from simulator.job import call

GROWING = {"batches": [(32, 80), (32, 20), (32, 48), (32, 64), (32, 80)], "first": 1}


def peak(recipe, limit=None):
    return call(drawn_programs.peak_on_gpus, recipe, limit, settings={"count": 2})


@pytest.mark.slow
@settings(max_examples=2)
@given(drawn_programs.recipes)
@example({"style": "buckets", "devices": 2, "norm": False, "predicts": False, **GROWING})
def test_no_limit_makes_a_program_take_more_than_stock(recipe):
    stock = peak(recipe)
    assert peak(recipe, "15G") <= 1.05 * stock
    assert peak(recipe, f"{stock / 3}M") <= stock / 3
