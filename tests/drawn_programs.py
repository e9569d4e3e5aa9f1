"""Training loops over buckets, changing shapes and chained modules, made from a few numbers.

Their activations are far larger than their weights, so a part of stock's peak is a workable limit.
"""

import mxbridge

# isort: split
import mxnet as mx
import numpy as np
from hypothesis import strategies as st
from mxnet.io import DataBatch, DataDesc

S, WIDTH, FEATURES, CLASSES = mx.sym, 48, 3, 4
SGD = {"learning_rate": 0.1, "momentum": 0.9}

#: The keywords of ``run``. Each batch is its rows and its length. Batch 0 is as bound, and
#: training begins at ``first``.
recipes = st.fixed_dictionaries(
    {
        "style": st.sampled_from(["buckets", "shapes", "chain", "gan"]),
        "devices": st.integers(1, 2),
        "norm": st.booleans(),
        "batches": st.lists(
            st.tuples(st.sampled_from([32, 32, 26, 40]), st.sampled_from([64, 48, 20, 80])),
            min_size=2,
            max_size=4,
        ),
        "first": st.integers(0, 1),
        "predicts": st.booleans(),
    }
)


def layers(name, norm, width):
    hidden = S.var("data")
    for depth in range(2):
        hidden = S.FullyConnected(hidden, num_hidden=WIDTH, flatten=False, name=f"{name}{depth}")
        hidden = S.BatchNorm(hidden, axis=2, name=f"{name}{depth}_norm") if norm else hidden
        hidden = S.tanh(hidden)
    return S.FullyConnected(hidden, num_hidden=width, flatten=False, name=f"{name}_out")


def judge(norm):
    return S.SoftmaxOutput(S.mean(layers("judge", norm, CLASSES), axis=1), name="softmax")


def batch_of(rows, length, scale):
    random, shape = np.random.RandomState(rows + length), (rows * scale, length, FEATURES)
    data, label = mx.nd.array(random.randn(*shape)), mx.nd.array(random.randint(4, size=shape[0]))
    descs = [DataDesc("data", shape)], [DataDesc("softmax_label", shape[:1])]
    return DataBatch([data], [label], 0, None, length, *descs)


def ready(module, data, labels, **options):
    module.bind(data, labels, **options)
    shapes = module.symbol.infer_shape(data=data[0].shape)[0]
    random = np.random.RandomState(0)
    weights = {
        name: mx.nd.array(random.randn(*shape) / 4)
        for name, shape in zip(module.symbol.list_arguments(), shapes)
        if name.endswith("weight")
    }
    module.init_params(arg_params=weights, allow_missing=True)
    module.init_optimizer(optimizer_params=SGD)
    return module


def run(classes, contexts, keywords, style, devices, norm, batches, first, predicts, scale=1):
    """All outputs, and then the weights. ``classes`` has a Module and a BucketingModule."""
    options = {"context": contexts[:devices], **keywords}
    # Stock keeps a bucket's rows as they were in its first batch.
    batches = [batch_of(batches[0][0] if style == "buckets" else n, k, scale) for n, k in batches]
    shapes, maker, found = (batches[0].provide_data, batches[0].provide_label), None, []
    if style == "buckets":
        names = ["data"], ["softmax_label"]
        last = classes.BucketingModule(
            lambda _: (judge(norm), *names), batches[0].bucket_key, **options
        )
    else:
        last = classes.Module(judge(norm), **options)
    if style in ("chain", "gan"):
        maker = classes.Module(layers("maker", norm, FEATURES), label_names=None, **options)
        ready(maker, shapes[0], None)
    ready(last, *shapes, inputs_need_grad=maker is not None)

    for batch in batches[first:]:
        if style == "gan":  # The judge takes a step on real rows first.
            last.forward_backward(batch)
            last.update()
        for is_train in [True, False] if predicts else [True]:
            made = batch
            if maker:
                maker.forward(DataBatch(batch.data), is_train)
                made = DataBatch(maker.get_outputs(), batch.label)
            last.forward(made, is_train)
            found.append(last.get_outputs()[0].asnumpy())
            if is_train:
                last.backward()
                if maker:
                    maker.backward(last.get_input_grads())
                    maker.update()
                last.update()
    mx.nd.waitall()
    for module in filter(None, [maker, last]):
        found += [side[name].asnumpy() for side in module.get_params() for name in sorted(side)]
    return found


def peak_on_gpus(recipe, limit):
    """In MiB, on simulated GPUs. Without a limit, stock's classes run."""
    from simulator import driver

    classes, keywords = (mxbridge, {"memory_limit": limit}) if limit else (mx.mod, {})
    run(classes, [mx.gpu(0), mx.gpu(1)], keywords, **recipe, scale=250)
    return max(driver.peaks())
