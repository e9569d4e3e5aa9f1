"""HDF5Dataset says what is wrong with a file, and where."""

import errno
import os
import resource
import subprocess
import sys

import numpy as np
import pytest

from mxbridge import HDF5Dataset

h5py = pytest.importorskip("h5py")

X = np.random.RandomState(0).rand(2000, 8)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.h5"


def write(path, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=X, **options)
    return path


def write_virtual(path, source):
    layout = h5py.VirtualLayout(X.shape, X.dtype)
    layout[:] = h5py.VirtualSource(source, "x", X.shape)
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("x", layout)


@pytest.mark.parametrize("key", ["feature", "train", "train/x/y", "no/such", "dangling", ""])
def test_a_missing_key_lists_the_datasets(path, key):
    write(path.with_name("other.h5"))
    with h5py.File(path, "w") as file:
        file["train/x"] = file["features"] = X
        file["linked"] = h5py.ExternalLink("other.h5", "x")
        file["dangling"] = h5py.SoftLink("/gone")
        file["train/loop"] = file["/"]
    with pytest.raises(
        KeyError, match=rf"data.h5 has no dataset '{key}'.*features, linked, train/x"
    ):
        HDF5Dataset(path, key)


def test_unequal_lengths_are_both_named(path):
    with h5py.File(path, "w") as file:
        file["x"], file["y"] = X, X[1:, 0]
    with pytest.raises(ValueError, match=r"data.h5 'x' has shape \(2000, 8\) and 'y' .*\(1999,\)"):
        HDF5Dataset(path, ["x", "y"])


@pytest.mark.parametrize("other", [X[:, 1:], X.astype("float32")])
def test_files_with_unlike_rows_are_both_named(path, other):
    with h5py.File(path.with_name("other.h5"), "w") as file:
        file["x"] = other
    with pytest.raises(ValueError, match=rf"data.h5 has float64.*other.h5 has {other.dtype}"):
        HDF5Dataset([write(path), path.with_name("other.h5")], "x")


@pytest.mark.parametrize(
    ("shape", "dtype", "words"),
    [
        ((3,), "S4", r"\|S4.*strings as integer codes"),
        ((3,), h5py.string_dtype(), "object.*strings as integer codes"),
        ((3,), [("a", "f4"), ("b", "i4")], r"\[\('a', .*'b'.*each field of a compound record"),
        ((3,), h5py.vlen_dtype("int32"), "object.*variable-length rows padded"),
        ((3,), "complex64", "complex64"),
        ((3,), h5py.ref_dtype, "object"),
        ((), "f4", r"float32 and shape \(\)"),
        (None, "f4", "float32 and shape None"),
    ],
)
def test_data_that_is_not_rows_of_numbers_is_refused(path, shape, dtype, words):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", shape, dtype)
    with pytest.raises(TypeError, match=f"'x' in .*data.h5 has type {words}"):
        HDF5Dataset(path, "x")


def test_an_integer_too_large_for_mxnet_is_refused(path):
    with h5py.File(path, "w") as file:
        file["x"] = np.array([1, 2**63 + 5], "uint64")
    with pytest.raises(OverflowError, match=f"data.h5 holds {2**63 + 5}"):
        HDF5Dataset(path, "x")[:]


def test_a_missing_filter_is_named(path):
    write(path, compression=399, allow_unknown_filter=True)
    with pytest.raises(OSError, match=r"data.h5 needs HDF5 filter 399.*pip install hdf5plugin"):
        HDF5Dataset(path, "x")


def test_files_that_cannot_be_opened_say_why(path):
    with pytest.raises(FileNotFoundError, match=r"data\.h5"):
        HDF5Dataset(path, "x")
    path.write_text("x,y\n1,2\n")
    with pytest.raises(OSError, match=r"data\.h5 is not an HDF5 file"):
        HDF5Dataset(path, "x")
    os.truncate(write(path), 5000)
    with pytest.raises(OSError, match=r"data\.h5 is truncated at 5000 bytes"):
        HDF5Dataset(path, "x")


def test_a_file_still_being_written_is_refused_and_left_open(path):
    with h5py.File(path, "w") as file:
        file["x"] = X
        with pytest.raises(OSError, match=r"data\.h5 is open for writing"):
            HDF5Dataset(path, "x")
        assert np.array_equal(file["x"], X)


def test_a_missing_source_is_an_error_and_not_zeros(path):
    write_virtual(path, "gone.h5")
    with pytest.raises(FileNotFoundError, match=r"data\.h5 draws on gone\.h5"):
        HDF5Dataset(path, "x")
    with h5py.File(path, "w") as file:
        file["x"] = h5py.ExternalLink("gone.h5", "x")
    with pytest.raises(OSError, match=r"data\.h5 links to 'x' in gone\.h5"):
        HDF5Dataset(path, "x")


@pytest.mark.parametrize("route", ["direct", "external", "virtual"])
@pytest.mark.parametrize("options", [{}, {"chunks": True}, {"compression": "gzip"}], ids=str)
def test_a_file_that_shrinks_between_batches_is_an_error(path, options, route):
    top = path.with_name("top.h5")
    write(path, **options)
    if route == "virtual":
        write_virtual(top, path.name)
    else:
        with h5py.File(top, "w") as file:
            file["x"] = h5py.ExternalLink(path.name, "x")
    dataset = HDF5Dataset(path if route == "direct" else top, "x")
    assert np.array_equal(dataset[:10], X[:10])
    os.truncate(path, 5000)
    for index in (slice(1900, None), -1):
        with pytest.raises(OSError, match=r"data\.h5 has shrunk from \d+ to 5000 bytes"):
            dataset[index]


def test_a_rewritten_file_is_not_read_at_the_old_addresses(path):
    dataset = HDF5Dataset(write(path), "x")
    write(path, chunks=(100, 2))
    with pytest.raises(OSError, match=r"data\.h5 has been modified"):
        dataset[0]


@pytest.mark.parametrize("chunks", [(50, 8), (500, 8)])
def test_a_damaged_chunk_names_its_file_every_time(path, chunks):
    content = bytearray(write(path, compression="gzip", chunks=chunks).read_bytes())
    content[50_000:50_100] = bytes(100)
    path.write_bytes(content)
    dataset = HDF5Dataset(path, "x")
    for _ in range(2):
        with pytest.raises(OSError, match=r"'x' in .*data\.h5 can't be read"):
            dataset[:]
    assert np.array_equal(dataset[1500:], X[1500:])


@pytest.mark.parametrize(
    ("paths", "keys"), [([], "x"), ([3], "x"), ("a.h5", []), ("a.h5", [0]), ("a.h5", {"x", "y"})]
)
def test_bad_arguments_are_named(paths, keys):
    with pytest.raises(ValueError, match=r"(path|keys) must be"):
        HDF5Dataset(paths, keys)


@pytest.mark.slow
def test_only_making_a_dataset_needs_h5py():
    code = "import sys; sys.modules['h5py'] = None; import mxbridge; mxbridge.HDF5Dataset('a', 'x')"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stderr.endswith("pip install 'mxbridge[hdf5]'\n")


def test_an_open_file_is_not_taken_for_a_list_of_paths(path):
    with h5py.File(path, "a") as file, pytest.raises(ValueError, match="must be a file name"):
        HDF5Dataset(file, "x")


@pytest.mark.parametrize("start", [512, 30_000])
def test_a_broken_index_names_its_file(path, start):
    content = bytearray(write(path, chunks=(8, 4)).read_bytes())
    content[start:] = bytes(len(content) - start)
    path.write_bytes(content)
    with pytest.raises(OSError, match=r"data\.h5"):
        HDF5Dataset([write(path.with_name("sound.h5")), path], "x")[:]


def test_a_sound_file_is_not_blamed_for_a_lack_of_descriptors(path):
    dataset, limits = HDF5Dataset(write(path), "x"), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        with pytest.raises(OSError) as caught:
            dataset[0]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert caught.value.errno == errno.EMFILE
    assert "h5dump" not in str(caught.value)
    assert np.array_equal(dataset[0], X[0])


@pytest.mark.parametrize("options", [{}, {"chunks": True}, {"compression": "gzip"}], ids=str)
def test_integers_take_another_files_type_only_if_it_holds_them(path, options):
    def both(*types):
        paths = [path.with_name(f"{dtype}.h5") for dtype in types]
        for one, dtype in zip(paths, types):
            with h5py.File(one, "w") as file:
                file.create_dataset("x", data=np.arange(3, dtype=dtype), **options)
        return HDF5Dataset(paths, "x")[:]

    for narrow, wide in ("uint8", "float32"), ("int16", "int64"):
        found = both(narrow, wide)
        assert (found.dtype, found.tolist()) == (wide, [0, 1, 2] * 2)
    with pytest.raises(ValueError, match="must be alike"):
        both("uint64", "float64")


@pytest.mark.parametrize("options", [{}, {"chunks": True}, {"compression": "gzip"}], ids=str)
def test_packed_netcdf_values_are_refused_or_unpacked_by_each_files_own_scale(path, options):
    paths, stored = [path, path.with_name("other.h5")], [-32767, -2, 3]
    attributes = [
        {"scale_factor": [0.5], "add_offset": [10.0], "_FillValue": np.int16([-32767])},
        {"scale_factor": 0.25, "missing_value": np.int16(3), "_Unsigned": np.bytes_("true")},
    ]
    for one, attrs in zip(paths, attributes):
        with h5py.File(one, "w") as file:
            file.create_dataset("x", data=np.int16(stored), **options).attrs.update(attrs)
            file.create_dataset("y", data=np.int16(stored)).attrs["scale_factor"] = 1.0
    with pytest.raises(ValueError, match=r"'x' in .*data.h5 holds packed values.*unpack=True"):
        HDF5Dataset(paths, ["y", "x"])
    assert HDF5Dataset(paths, "x", unpack=False)[:].tolist() == stored * 2
    dataset = HDF5Dataset(paths, ["x", "y"], unpack=True)
    for x, y in dataset[:], dataset[:]:
        np.testing.assert_array_equal(x, [np.nan, 9, 11.5, 32769 / 4, 65534 / 4, np.nan])
        assert (y.dtype, y.tolist()) == (np.int32, stored * 2)


def test_unpacking_finds_missing_and_unsigned_values_without_a_scale(path):
    with h5py.File(path, "w") as file:
        attributes = {"_FillValue": np.int8([-1]), "_Unsigned": np.bytes_("true")}
        file.create_dataset("x", data=np.int8([-1, -56, 3])).attrs.update(attributes)
    np.testing.assert_array_equal(HDF5Dataset(path, "x", unpack=True)[:], [np.nan, 200, 3])
