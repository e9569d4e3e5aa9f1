"""Imports go one way, as docs/architecture.rst describes."""

import subprocess
import sys

import grimp
import pytest

LAYERS = [
    ["training"],
    ["memory"],
    ["slicing"],
    ["adapters"],
    ["stream"],
    ["sources"],
    ["fetch"],
    ["records"],
    ["datasets"],
    ["batch", "samplers", "install"],
    ["checks", "metrics"],
]


@pytest.fixture(scope="module")
def graph():
    return grimp.build_graph("mxbridge", include_external_packages=True, cache_dir=None)


def test_no_layer_imports_one_above_it_or_beside_it(graph):
    layers = [grimp.Layer(*names) for names in LAYERS]
    assert not graph.find_illegal_dependencies_for_layers(layers, containers={"mxbridge"})


def test_the_samplers_and_the_shares_need_no_mxnet():
    code = (
        "import sys; sys.modules['mxnet'] = None\n"
        "import mxbridge.batch.shares\n"
        "from mxbridge import BucketSampler, EpochSampler\n"
        "print(list(EpochSampler(4, 2)), list(BucketSampler([1, 9, 1], 2, buckets=2)))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "[[0, 1], [2, 3]] [[0, 2], [1]]\n", done.stderr


def test_ctypes_serves_only_mxnets_arrays_and_loading_its_libraries(graph):
    users = graph.find_modules_that_directly_import("ctypes")
    assert {name.rpartition(".")[0] for name in users} == {"mxbridge.batch", "mxbridge.install"}
