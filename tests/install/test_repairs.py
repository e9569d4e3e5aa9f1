"""Importing mxbridge makes MXNet work, says what to install when it can't, and does no more.

Each stack that CI runs exercises another part of the layer.
"""

import configparser
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import mxbridge

# isort: split
import mxnet as mx

ROOT = Path(__file__).parents[2]
UNAIDED = np.lib.NumpyVersion(np.__version__) < "1.24.0"
CHANGES = """
import json, sys
import numpy as np

def state():
    return {
        "numpy": {name: id(value) for name, value in vars(np).items()},
        "print options": {**np.get_printoptions(), "scalar": repr(np.int64(2))},
        "errors": np.geterr(),
        "hooks": {id(f): 1 for f in sys.meta_path if "mxbridge" in type(f).__module__},
        "invented modules": {
            name: 1 for name, module in list(sys.modules.items())
            if name.startswith("distutils") and not hasattr(module, "__file__")
        },
    }

before = state()
import mxbridge, mxnet
after = state()
print(json.dumps({
    "altered": [[part, key] for part in before for key in before[part]
                if after[part].get(key) != before[part][key]],
    "added": [[part, key] for part in after for key in after[part] if key not in before[part]
              if not isinstance(vars(np).get(key), type(sys))],
    "c_str": sys.modules["mxnet.base"].c_str.__module__,
}))
"""


def python(code, *flags, path=()):
    folders = [*path, Path(mxbridge.__file__).parent.parent]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, folders))}
    command = [sys.executable, *flags, "-c", code]
    return subprocess.run(command, env=env, capture_output=True, text=True)


def import_error(tmp_path, source):
    """What using mxbridge says when this is the code of the mxnet package."""
    (tmp_path / "mxnet").mkdir()
    (tmp_path / "mxnet" / "__init__.py").write_text(source)
    done = python("from mxbridge import Module", path=[tmp_path])
    return done.stderr.rpartition("\nImportError: ")[2]


def test_the_import_only_adds_numpy_names_and_only_where_mxnet_needs_them():
    done = python(CHANGES)
    assert done.returncode == 0, done.stderr
    changes = json.loads(done.stdout)
    assert changes["altered"] == []
    if UNAIDED:
        assert changes["added"] == []
        assert changes["c_str"] == "mxnet.base"
    else:
        assert {part for part, _ in changes["added"]} == {"numpy"}
        assert ["numpy", "float"] not in changes["added"]


def test_the_import_works_after_a_failed_import_of_mxnet():
    done = python(
        "try: import mxnet\n"
        "except (AttributeError, ImportError): pass\n"
        "import mxbridge, mxnet as mx\n"
        "print(mx.base.__name__, mx.nd.ones(3).sum().asscalar())"
    )
    assert done.stdout == "mxnet.base 3.0\n", done.stderr


def test_numpy_numbers_serve_in_shapes_and_operator_arguments():
    shape = tuple(np.array([2, 3]))
    assert mx.nd.zeros(shape).shape == (2, 3)
    assert mx.sym.var("x", shape=shape).infer_shape()[0] == [(2, 3)]
    assert mx.sym.var("x").reshape(shape).infer_shape(x=(6,))[1] == [(2, 3)]
    anchors = mx.nd.contrib.MultiBoxPrior(mx.nd.zeros((1, 1, 1, 1)), sizes=[np.float32(0.5)])
    assert anchors.asnumpy().tolist() == [[[0.25, 0.25, 0.75, 0.75]]]


def test_records_take_array_labels():
    record = mx.recordio.pack(mx.recordio.IRHeader(0, [1.5, 2.5], 7, 0), b"payload")
    header, payload = mx.recordio.unpack(record)
    assert (header.label.tolist(), header.id, payload) == ([1.5, 2.5], 7, b"payload")


def test_a_name_that_mentions_a_numpy_number_is_left_alone():
    assert mx.sym.var("run-(np.int64(2),)").name == "run-(np.int64(2),)"


@pytest.mark.filterwarnings("ignore:msort is deprecated")
@pytest.mark.skipif(mx.__version__ < "1.7", reason="MXNet 1.6 has none of these functions")
def test_mxnets_numpy_functions_work_where_numpy_dropped_their_helpers():
    values = mx.np.array([[3.0, 1.0], [2.0, 4.0]])
    assert mx.np.pad(values, ((0, 0), (1, 0))).tolist() == [[0, 3, 1], [0, 2, 4]]
    assert mx.np.msort(values.asnumpy()).tolist() == [[2, 1], [3, 4]]
    assert mx.np.in1d(values.asnumpy(), [1, 2]).tolist() == [False, True, True, False]
    assert mx.np.trapz([1, 3]) == 2
    assert np.prod(values, axis=0).tolist() == [6, 4]


@pytest.mark.parametrize("leftover_folder", [False, True])
def test_without_mxnet_the_error_gives_the_command(tmp_path, leftover_folder):
    if leftover_folder:
        (tmp_path / "mxnet").mkdir()
    error = python("from mxbridge import Module", "-S", path=[tmp_path]).stderr
    assert "ImportError: mxbridge needs MXNet, which is not installed" in error
    assert f"{sys.executable} -m pip install --no-deps --force-reinstall mxnet==1.9.1" in error


@pytest.mark.parametrize(
    ("library", "cure"),
    [
        ("libquadmath.so.0", "apt-get install libquadmath0"),
        ("libgomp.so.1", "apt-get install libgomp1"),
        ("libarmpl_lp64_mp.so", "liblapacke.so.3 libarmpl_lp64_mp.so"),
        ("libcudart.so.11.0", "pip install nvidia-cuda-runtime-cu11"),
        ("libcudart.so.10.2", "CUDA version in the build's name"),
        ("libz.so.1", "apt-get install zlib1g"),
        ("libunusual.so.7", "apt-file search libunusual.so.7"),
    ],
)
def test_a_missing_system_library_is_named_with_its_cure(tmp_path, library, cure):
    # The loader's own words for an absent library, with the name of one that may be present here.
    error = import_error(
        tmp_path,
        "import ctypes\n"
        "try: ctypes.CDLL('libabsent.so')\n"
        f"except OSError as e: raise OSError(str(e).replace('libabsent.so', {library!r}))",
    )
    assert error.startswith(f"MXNet can't find {library}. ")
    assert cure in error


def test_a_missing_dependency_of_mxnet_is_named(tmp_path):
    error = import_error(tmp_path, "import absent_package")
    assert error.startswith("MXNet is incomplete: No module named 'absent_package'")
    assert "pip install numpy requests graphviz" in error


def test_mxnet_2_is_refused(tmp_path):
    error = import_error(tmp_path, "__version__, gluon = '2.0.0', None")
    assert error.startswith("mxbridge needs the Module API, which MXNet 2.0.0 doesn't have")


def test_the_base_install_requires_neither_mxnet_nor_numpy():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    assert setup["options"]["install_requires"].split() == ["pillow>=10", "tqdm"]
