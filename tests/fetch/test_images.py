"""Encoded images and random transforms give the bare loader's bits under the same seeds."""

import itertools
import random
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import mxnet as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from image_support import KINDS, encode, noise, write_images
from mxnet.gluon.data import ArrayDataset, DataLoader, SimpleDataset, vision
from mxnet.gluon.data.vision import transforms as T
from PIL import Image
from same_bits import bits, check_same, seed
from support import run

from mxbridge import DataIterLoader, ImageRecords, RandomCrop

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def write_folder(folder, images):
    for number, data in enumerate(images):
        (folder / f"class{number // 4}").mkdir(exist_ok=True)
        (folder / f"class{number // 4}" / f"{number:02}.jpg").write_bytes(data)
    return str(folder)


def of_pixels(hold):
    return lambda _, images: hold([mx.image.imdecode(data) for data in images])


ENCODED = {
    "records": lambda folder, images: vision.ImageRecordDataset(write_images(folder, images)),
    "folder": lambda folder, images: vision.ImageFolderDataset(write_folder(folder, images)),
    "ImageRecords": lambda folder, images: ImageRecords(write_images(folder, images)),
}
SOURCES = {
    **ENCODED,
    "list": of_pixels(lambda images: ArrayDataset(images, list(range(len(images))))),
    "array": of_pixels(lambda images: ArrayDataset(mx.nd.stack(*images), np.arange(len(images)))),
}


def jpegs(count, sizes=((22, 30),)):
    return [encode(noise(*sizes[row % len(sizes)], seed=row)) for row in range(count)]


def tensors(dataset, *steps):
    return dataset.transform_first(T.Compose([*steps, T.ToTensor(), T.Normalize(MEAN, STD)]))


class Own(mx.gluon.Block):
    """Draws from every generator, and changes its input in place."""

    def forward(self, x):
        assert isinstance(x, mx.nd.NDArray)
        x = mx.nd.image.random_flip_top_bottom(x)
        x[random.randrange(4), np.random.randint(4)] = 9
        return x


# Sides stay even: MXNet's flips leave the middle of an odd side uninitialised.
STEPS = {
    "flip": T.RandomFlipLeftRight,
    "upside down": T.RandomFlipTopBottom,
    "brightness": lambda: T.RandomBrightness(0.4),
    "contrast": lambda: T.RandomContrast(0.4),
    "saturation": lambda: T.RandomSaturation(0.4),
    "hue": lambda: T.RandomHue(0.2),
    "jitter": lambda: T.RandomColorJitter(0.4, 0.4, 0.4),
    "lighting": lambda: T.RandomLighting(0.1),
    "resize": lambda: T.Resize((14, 12), interpolation=2),
    "window": lambda: T.CropResize(1, 0, 6, 7, (8, 10), 1),
    "centre": lambda: T.CenterCrop((12, 8)),
    "random size": lambda: T.RandomResizedCrop(10),
    "random method": lambda: T.RandomResizedCrop((12, 10), interpolation=10),
    "padded": lambda: RandomCrop((10, 8), 3),
    "cast": lambda: T.Cast("float32"),
    "own": Own,
}
if hasattr(T, "RandomApply"):
    STEPS["perhaps"] = lambda: T.RandomApply(T.Compose([T.RandomFlipLeftRight(), STEPS["hue"]()]))
ENDINGS = {
    "nothing": lambda: [],
    "tensor": lambda: [T.ToTensor()],
    "normal": lambda: [T.ToTensor(), T.Normalize(MEAN, STD)],
    "half": lambda: [T.ToTensor(), T.Normalize(0.5, 0.3), T.Cast("float16")],
}


@settings(max_examples=80)
@given(
    source=st.sampled_from(list(SOURCES)),
    names=st.lists(st.sampled_from(list(STEPS)), max_size=5),
    ending=st.sampled_from(list(ENDINGS)),
    rows=st.sampled_from([1, 7, 19]),
    size=st.sampled_from([1, 3, 19]),
    mixed=st.booleans(),
)
def test_any_chain_gives_the_loaders_bits(
    tmp_path_factory, source, names, ending, rows, size, mixed
):
    mixed = mixed and source != "array"
    images = jpegs(rows, [(22, 30), (16, 12)] if mixed else [(22, 30)])
    dataset = SOURCES[source](tmp_path_factory.mktemp("images"), images)
    steps = [STEPS[name]() for name in [*names, "centre" if mixed else "flip"]]
    dataset = dataset.transform_first(T.Compose(steps + ENDINGS[ending]()))
    check_same(DataLoader(dataset, size, shuffle=True))


@pytest.mark.parametrize(
    "names",
    [
        ["padded", "flip"],
        ["flip", "upside down", "flip"],
        ["cast", "upside down", "flip"],
        ["flip", "jitter", "upside down"],
    ],
)
def test_a_large_batch_makes_the_loaders_draws_and_no_others(names):
    pixels = mx.nd.array(np.stack([noise(8, 10, row) for row in range(300)]), dtype="uint8")
    loader = DataLoader(tensors(ArrayDataset(pixels), *(STEPS[name]() for name in names)), 299)

    def outcome(make):
        seed(1)
        return bits(make(loader)), random.random(), bits([STEPS["jitter"]()(pixels[0])])

    assert outcome(DataIterLoader) == outcome(iter)


@pytest.mark.parametrize("flag", [0, 1])
@pytest.mark.parametrize("source", [vision.ImageRecordDataset, vision.ImageFolderDataset])
def test_every_kind_of_image_gives_mxnets_pixels(tmp_path, source, flag):
    images = [make(noise(23, 37)) for make in KINDS.values()]
    write = write_images if source is vision.ImageRecordDataset else write_folder
    assert "simplejpeg" in check_same(DataLoader(source(write(tmp_path, images), flag), 5))


@settings(max_examples=60)
@given(st.sampled_from(list(KINDS)[:6]), st.integers(1, 40), st.integers(1, 40))
def test_jpegs_of_any_size_give_mxnets_pixels(tmp_path_factory, kind, height, width):
    path = write_images(tmp_path_factory.mktemp("size"), [KINDS[kind](noise(height, width))])
    check_same(DataLoader(vision.ImageRecordDataset(path), 1))


def test_a_damaged_jpeg_that_mxnet_reads_gives_its_pixels(tmp_path):
    data = encode(noise(64, 64))
    images = [data, data[:1500] + b"\xff\xd9", data[:1200] + data[1300:], data[:-2]]
    check_same(DataLoader(vision.ImageRecordDataset(write_images(tmp_path, images)), 4))


@pytest.mark.parametrize("source", ENCODED)
def test_selections_and_array_labels_give_the_loaders_bits(tmp_path, source):
    dataset = ENCODED[source](tmp_path, jpegs(9))
    if source != "folder":
        dataset = type(dataset)(write_images(tmp_path, jpegs(9), np.arange(18).reshape(9, 2)))
    if source == "ImageRecords":
        dataset = SimpleDataset(dataset.transform_first(T.RandomFlipLeftRight()))
    check_same(DataLoader(tensors(dataset.shard(2, 0), T.Resize(8)).take(4), 3, shuffle=True))


def test_np_mode_gives_the_loaders_bits(tmp_path, np_mode):
    steps = [STEPS[name]() for name in ("random size", "padded", "flip", "jitter", "resize")]
    for source in "records", "ImageRecords":
        check_same(DataLoader(tensors(ENCODED[source](tmp_path, jpegs(5)), *steps), 3))


@pytest.mark.skipif(not hasattr(T, "RandomRotation"), reason="needs MXNet 1.7")
def test_transforms_can_follow_to_tensor(tmp_path):
    steps = [T.RandomResizedCrop(8), T.ToTensor(), T.RandomRotation((-9, 9)), T.Normalize(0.1, 2)]
    dataset = ENCODED["records"](tmp_path, jpegs(5)).transform_first(T.Compose(steps))
    check_same(DataLoader(dataset, 3))


@pytest.mark.parametrize("extra", [[], [T.RandomBrightness(0)]])
def test_a_flip_keeps_the_middle_of_an_odd_side(extra):
    image = noise(5, 7)
    dataset = ArrayDataset(mx.nd.array([image] * 16, dtype="uint8"))
    chain = T.Compose([T.RandomFlipLeftRight(), *extra])
    (batch,) = DataIterLoader(DataLoader(dataset.transform_first(chain), 16))
    assert {row.tobytes() for row in batch.asnumpy()} == {image.tobytes(), image[:, ::-1].tobytes()}


@pytest.mark.parametrize("encoded", [False, True])
@pytest.mark.parametrize("own", ["batchify_fn", "transform"])
def test_a_flip_keeps_the_middle_beside_functions_of_the_users_own(own, encoded, tmp_path):
    image, chain = noise(5, 7), T.Compose([T.RandomFlipLeftRight(), T.Cast("int32")])
    dataset = ArrayDataset(mx.nd.array([image] * 24, dtype="uint8"), np.zeros(24))
    if encoded:
        (tmp_path / "class").mkdir()
        for number in range(24):
            Image.fromarray(image).save(tmp_path / f"class/{number}.png")
        dataset = vision.ImageFolderDataset(str(tmp_path))
    dataset, stack = dataset.take(16).transform_first(chain), None
    if own == "transform":
        dataset = dataset.transform(lambda x, y: (x, y))
    else:
        stack = lambda samples: (mx.nd.stack(*[x for x, _ in samples]), np.zeros(16))  # noqa: E731
    [(batch, _)] = DataIterLoader(DataLoader(dataset, 16, batchify_fn=stack))
    found = {row.tobytes() for row in batch.asnumpy().astype("uint8")}
    assert found == {image.tobytes(), image[:, ::-1].tobytes()}


@pytest.mark.parametrize(
    ("channels", "step"),
    [(1, T.RandomHue(0.2)), (1, T.RandomLighting(0.2)), (3, T.RandomColorJitter())],
)
def test_a_jitter_with_nothing_to_change_keeps_the_image(channels, step):
    images = np.stack([noise(4, 6, row)[..., :channels] for row in range(4)])
    dataset = ArrayDataset(mx.nd.array(images, dtype="uint8")).transform_first(step)
    (batch,) = DataIterLoader(DataLoader(dataset, 4))
    np.testing.assert_array_equal(batch.asnumpy(), images)


def test_functions_of_a_whole_sample_still_get_the_fast_decoder(tmp_path):
    def both(image, label):
        return Own()(image), label + random.random()

    path = write_images(tmp_path, jpegs(20))
    plain = vision.ImageRecordDataset(path)
    for loader in [
        DataLoader(tensors(vision.ImageRecordDataset(path, transform=both)), 18),
        DataLoader(tensors(plain.transform_first(Own()).transform(both)), 18),
        DataLoader(
            plain, 18, batchify_fn=lambda samples: mx.nd.stack(*[x for x, _ in samples]) + 1
        ),
    ]:
        assert "simplejpeg" in check_same(loader)


def test_an_own_transform_gets_the_type_that_the_dataset_gives(tmp_path):
    def from_numpy(image):
        assert type(image) is np.ndarray
        return mx.nd.array(image, dtype="uint8")

    records = ImageRecords(write_images(tmp_path, jpegs(4)), transform=from_numpy)
    arrays = ArrayDataset(np.stack([noise()] * 4), np.arange(4)).transform_first(from_numpy)
    for dataset in records, arrays:
        reason = check_same(DataLoader(tensors(dataset, T.RandomFlipLeftRight()), 3))
        assert "from_numpy, RandomFlipLeftRight per sample" in reason


def test_an_own_transform_may_refill_its_result(tmp_path):
    buffer = mx.nd.zeros((22, 30, 3), dtype="uint8")
    dataset = ENCODED["records"](tmp_path, jpegs(5)).transform_first(lambda x: x.copyto(buffer))
    check_same(DataLoader(tensors(dataset), 5))


def test_images_of_two_sizes_in_a_batch_are_refused_with_both_shapes(tmp_path):
    dataset = ENCODED["records"](tmp_path, [*jpegs(17), *jpegs(1, [(8, 8)])])
    with pytest.raises(ValueError, match=r"\(3, 8, 8\).*\(3, 22, 30\)"):
        list(DataIterLoader(DataLoader(tensors(dataset), 18)))


@pytest.mark.parametrize("bad", [b"not an image at all", b"\xff\xd8\xff", b""])
@pytest.mark.parametrize("source", ENCODED)
def test_an_image_that_cannot_be_decoded_is_named_and_leaves_no_thread(tmp_path, source, bad):
    images = jpegs(36)
    images[18] = images[19] = bad
    threads = threading.active_count()
    with pytest.raises((mx.MXNetError, ValueError), match=r"at sample 18\."):
        list(DataIterLoader(DataLoader(tensors(ENCODED[source](tmp_path, images)), 36)))
    assert threading.active_count() == threads
    mx.nd.waitall()


def test_a_transform_that_fails_names_its_sample(tmp_path):
    calls = itertools.count()
    dataset = ENCODED["records"](tmp_path, jpegs(20))
    dataset = dataset.transform_first(lambda x: {False: x}[next(calls) == 17])
    with pytest.raises(KeyError, match=r"at sample 2\."):
        list(DataIterLoader(DataLoader(tensors(dataset), 20, sampler=range(19, -1, -1))))


@pytest.mark.parametrize("source", ENCODED)
@pytest.mark.parametrize("threads", [False, True])
def test_workers_give_the_same_images(tmp_path, source, threads):
    dataset = tensors(ENCODED[source](tmp_path, jpegs(40)), T.Resize(12), T.CenterCrop(8))
    expected = bits(DataLoader(dataset, 18))
    with DataIterLoader(DataLoader(dataset, 18, num_workers=2, thread_pool=threads)) as ours:
        assert bits(ours) == expected


def test_augmenting_works_while_autograd_records():
    dataset = ArrayDataset(mx.nd.array([noise(6, 14)] * 5, dtype="uint8"))
    for names in ["flip"], ["flip", "lighting"]:
        with mx.autograd.record():
            check_same(DataLoader(tensors(dataset, *(STEPS[name]() for name in names)), 5))


def test_augmenting_leaves_the_numbers_of_unnamed_symbols_alone():
    dataset = ArrayDataset(mx.nd.zeros((2, 4, 4, 3))).transform_first(T.RandomFlipTopBottom())
    with mx.name.NameManager():
        list(DataIterLoader(DataLoader(dataset, 2)))
        assert mx.sym.concat(mx.sym.var("x")).name == "concat0"


@pytest.mark.slow
def test_the_example_trains_from_a_record_file():
    example = Path(__file__).parents[2] / "examples" / "image_records.py"
    done = subprocess.run([sys.executable, example], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert float(re.search(r"accuracy ([\d.]+)%", done.stdout)[1]) > 93
    assert "whole-batch" in done.stdout


@pytest.mark.slow
def test_without_the_extra_the_bits_are_the_same_and_stats_name_it(tmp_path):
    write_images(tmp_path, jpegs(20))
    done = run(
        tmp_path,
        """
        import sys
        sys.modules["simplejpeg"] = None
        import mxnet as mx
        from mxnet.gluon.data import DataLoader, vision
        flip, to_tensor = vision.transforms.RandomFlipLeftRight(), vision.transforms.ToTensor()

        def pixels(dataset, wrap):
            mx.random.seed(0)
            loader = wrap(DataLoader(dataset.transform_first(flip).transform_first(to_tensor), 18))
            return [x.asnumpy().tobytes() for x, _ in loader], loader

        bare, _ = pixels(vision.ImageRecordDataset("data.rec"), iter)
        for dataset in vision.ImageRecordDataset("data.rec"), mxbridge.ImageRecords("data.rec"):
            ours, loader = pixels(dataset, mxbridge.DataIterLoader)
            print(ours == bare, loader.stats.path, "mxbridge[images]" in loader.stats.reason)
        """,
    )
    assert (done.stdout, done.stderr) == ("True whole-batch True\n" * 2, "")


@pytest.mark.parametrize("kind", ["decoded", "bytes"])
def test_prefetching_adapters_over_one_record_file_keep_their_own_rows(tmp_path, kind):
    path = write_images(tmp_path, jpegs(60))
    dataset = vision.ImageRecordDataset(path)
    expected = [dataset[row][1] for row in range(60)]
    if kind == "bytes":
        dataset = mx.gluon.data.RecordFileDataset(path)
    reader, seek = dataset._record, dataset._record.seek
    if kind == "bytes":
        dataset = dataset.transform(lambda record: (0, mx.recordio.unpack(record)[0].label))

    def slow_seek(key):
        seek(key)
        time.sleep(1e-4)

    reader.seek = slow_seek
    loaders = [DataIterLoader(DataLoader(dataset, 10), prefetch=4) for _ in range(2)]
    for batches in zip(*zip(*loaders)):
        assert [label for _, labels in batches for label in labels.asnumpy()] == expected


def test_the_users_own_reads_of_a_record_file_leave_a_prefetching_adapter_its_rows(tmp_path):
    dataset = vision.ImageRecordDataset(write_images(tmp_path, jpegs(60)))
    dataset._record.seek(7)
    with DataIterLoader(DataLoader(dataset, 10), prefetch=4) as loader:
        assert [label for _, labels in loader for label in labels.asnumpy()] == list(range(60))
    assert mx.recordio.unpack(dataset._record.read())[0].label == 7


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_batch_of_several_groups_gives_the_loaders_bits(tmp_path, ending):
    steps = [STEPS[name]() for name in ("padded", "flip", "lighting")] + ENDINGS[ending]()
    dataset = ENCODED["records"](tmp_path, jpegs(90)).transform_first(T.Compose(steps))
    check_same(DataLoader(dataset, 89))
