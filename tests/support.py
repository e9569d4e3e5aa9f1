"""Small data whose every row says which row it is, and what else the tests share."""

import io
import subprocess
import sys
import textwrap

import mxnet as mx
import numpy as np
from mxnet.gluon.data import ArrayDataset, DataLoader, Dataset
from PIL import Image


def table(rows, width=3):
    """Row i holds i in every column, and has the label i."""
    ids = np.arange(rows, dtype="float32")
    return np.repeat(ids[:, None], width, 1), ids


def loader_of(rows, batch_size, **options):
    return DataLoader(ArrayDataset(*table(rows)), batch_size, **options)


class Rows(Dataset):
    """The same rows behind a ``__getitem__`` of its own, which notes what it is asked for."""

    def __init__(self, rows):
        self.x, self.y = table(rows)
        self.loaded = []

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        self.loaded.append(int(index))
        return self.x[index], self.y[index]


class Feed(mx.io.DataIter):
    """A hand-written iterator, which gives the listed rows with the listed pads."""

    def __init__(self, batches, size=4, pads=None, **attributes):
        super().__init__(size)
        self.provide_data, self.provide_label = [("data", (size, 3))], [("softmax_label", (size,))]
        self.batches, self.pads, self.step = batches, pads or [0] * len(batches), 0
        vars(self).update(attributes)

    def reset(self):
        self.step = 0

    def next(self):
        if self.step == len(self.batches):
            raise StopIteration
        rows, pad = self.batches[self.step], self.pads[self.step]
        self.step += 1
        x, y = (mx.nd.array(array[rows]) for array in table(max(rows) + 1))
        return mx.io.DataBatch([x], [y], pad, np.array(rows))


def ids_of(batch):
    """The real rows of a DataBatch or a tuple, checked to be paired with their own labels."""
    if isinstance(batch, mx.io.DataBatch):
        data, label, pad = batch.data[0], batch.label[0], batch.pad or 0
    else:
        (data, label), pad = batch, 0
    data, label = (a.asnumpy() if hasattr(a, "asnumpy") else np.asarray(a) for a in (data, label))
    ids = data.reshape(len(data), -1)[:, 0].astype(int)
    if label.ndim < 3:
        assert ids.tolist() == label.ravel().tolist()
    return ids[: len(ids) - pad].tolist()


def batches_of(source):
    # Kept first and read afterwards, so that an overwritten batch shows.
    return [ids_of(batch) for batch in list(source)]


def rows_of(source):
    return [row for batch in batches_of(source) for row in batch]


def cut(rows, batch_size):
    rows = list(rows)
    return [rows[start : start + batch_size] for start in range(0, len(rows), batch_size)]


def classes(rows, width=5):
    x = np.random.RandomState(0).randn(rows, width)
    return x, (x[:, 0] > 0).astype("int64") + (x[:, 1] > 0)


def mlp():
    hidden = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=8, name="hidden")
    scores = mx.sym.FullyConnected(mx.sym.tanh(hidden), num_hidden=3, name="scores")
    return mx.sym.SoftmaxOutput(scores, name="softmax")


def weights(module):
    return {name: array.asnumpy().tobytes() for name, array in module.get_params()[0].items()}


def write_records(folder, rows, label=float):
    """A RecordIO file in which image i has the grey level i."""
    paths = {"path_imgidx": str(folder / "images.idx"), "path_imgrec": str(folder / "images.rec")}
    writer = mx.recordio.MXIndexedRecordIO(*paths.values(), "w")
    for row in range(rows):
        png = io.BytesIO()
        Image.fromarray(np.full((4, 4, 3), row, "uint8")).save(png, "PNG")
        header = mx.recordio.IRHeader(0, label(row), row, 0)
        writer.write_idx(row, mx.recordio.pack(header, png.getvalue()))
    writer.close()
    return paths


def csv_uri(path):
    # The parser's threads race on the default delimiter, which all CSVIters share. Once in a few
    # hundred iterators, that makes every later one fail with bad_alloc.
    return f"{path}?delimiter=,"


def csv(folder, rows, size, **options):
    for name, array in zip("xy", table(rows)):
        np.savetxt(folder / f"{name}.csv", array, "%d", ",")
    files = {"data_csv": csv_uri(folder / "x.csv"), "label_csv": csv_uri(folder / "y.csv")}
    return mx.io.CSVIter(**files, data_shape=(3,), batch_size=size, **options)


def script(folder, code):
    """The command that runs ``code`` in a new interpreter."""
    path = folder / "script.py"
    path.write_text("import mxbridge\n" + textwrap.dedent(code))
    return [sys.executable, str(path)]


def run(folder, code):
    return subprocess.run(
        script(folder, code), cwd=folder, capture_output=True, text=True, timeout=90
    )
