"""Imports go one way, as docs/architecture.rst describes."""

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
    ["datasets"],
    ["batch", "samplers", "install"],
]


@pytest.fixture(scope="module")
def graph():
    return grimp.build_graph("mxbridge", include_external_packages=True, cache_dir=None)


def test_no_layer_imports_one_above_it_or_beside_it(graph):
    layers = [grimp.Layer(*names) for names in LAYERS]
    assert not graph.find_illegal_dependencies_for_layers(layers, containers={"mxbridge"})


@pytest.mark.parametrize("module", ["mxbridge.samplers", "mxbridge.batch.shares"])
def test_the_arithmetic_needs_no_mxnet(graph, module):
    assert "mxnet" not in graph.find_upstream_modules(module, as_package=True)


def test_ctypes_has_one_home(graph):
    users = graph.find_modules_that_directly_import("ctypes")
    assert {name.rpartition(".")[0] for name in users} == {"mxbridge.batch"}
