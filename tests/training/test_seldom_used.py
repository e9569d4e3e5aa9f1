"""The parts of Module's API that few programs touch give stock's numbers too."""

import numpy as np
import pytest
from device_support import SGD, S, assert_close, classifier, devices, mx, scores, table
from legacy_programs import steady_stock
from mxnet.io import DataBatch, DataDesc

import mxbridge


def batch(rows=8, seed=0, **options):
    x, y = table(rows, seed=seed)
    return DataBatch([mx.nd.array(x)], [mx.nd.array(y)], **options)


def ready(module, data=(("data", (8, 4)),), labels=(("softmax_label", (8,)),), **options):
    module.bind(list(data), labels and list(labels), **options)
    mx.random.seed(0)
    module.init_params(mx.init.Normal(0.5))
    return module


def gradients(module):
    return [sum(each.asnumpy() for each in copies) for copies in module._exec_group.grad_arrays]


def weights(module):
    return [array for _, array in sorted(module.get_params()[0].items())]


def normalized():
    return scores(S.BatchNorm(S.FullyConnected(S.var("data"), num_hidden=4, name="a"), name="b"))


def second_backward_through_a_whole_stage(classes, options, _):
    mixed = S.softmax(S.softmax(S.softmax(normalized(), axis=0) * 9, axis=0) * 9, axis=0)
    mixed = S.dot(S.dot(mixed, mixed, transpose_b=True), S.log_softmax(mixed, axis=0))
    net = S.FullyConnected(mixed, num_hidden=2, name="last")
    module, found = ready(classes.Module(net, label_names=None, **options), labels=None), []
    for seed in 1, 2:
        if seed == 1 or classes is mx.mod:  # Stock's backward pass overwrites its activations.
            module.forward(DataBatch(batch().data), True)
        module.backward([mx.nd.array(table(8, (2,), seed)[0])])
        found += gradients(module)
    return found


def second_backward_after_a_refill_and_an_update(classes, options, _):
    module = ready(classes.Module(scores(), label_names=None, **options), labels=None)
    module.init_optimizer(optimizer_params=SGD)
    [buffer], heads = batch().data, [mx.nd.ones((8, 3))]
    module.forward(DataBatch([buffer]), True)
    module.backward(heads)
    buffer[:] = 7
    module.backward(heads)
    found = gradients(module)
    module.update()
    module.backward(heads)
    return found + module.get_outputs()


def many_axes_and_integers_beside_a_convolution(classes, options, _):
    data = S.reshape(S.var("data"), (0, 1, 2, 2))
    hidden = S.Convolution(data, num_filter=2, kernel=(1, 1)).reshape((0, 1, 1, 1, 2, 2, 2))
    steps = S.relu(S.cast(S.BlockGrad(data) * 3, "int32")).astype("float32")
    net = S.concat(S.relu(hidden + hidden).flatten(), steps.flatten())
    net = classifier(S.BatchNorm(S.FullyConnected(net, num_hidden=4, name="a"), name="b"))
    module = ready(classes.Module(net, **options))
    module.forward_backward(batch())
    return module.get_outputs()


def shared_modules_between_their_passes(classes, options, _):
    net = S.SoftmaxOutput(normalized(), name="softmax")
    first, second = ready(classes.Module(net, **options)), classes.Module(net, **options)
    second.bind(first.data_shapes, first.label_shapes, shared_module=first)
    found = []
    for module, seed in (first, 0), (second, 1), (first, 2):
        module.forward(batch(seed=seed), True)
        found += module.get_outputs()[0].copy(), *(module.backward() or gradients(module))
    return found


def sum_from_an_earlier_stage(classes, options, _):
    total = S.sum(S.square(hidden := scores()))
    later = S.sum(S.abs(S.broadcast_div(hidden, S.sqrt(total))))
    module = classes.Module(S.MakeLoss(total + later), label_names=None, **options)
    ready(module, labels=None).forward_backward(DataBatch(batch().data))
    return module.get_outputs() + gradients(module)


def batch_size_in_a_slice(classes, options, _):
    net = classifier(S.reshape(S.slice(S.var("data"), (0, 0), (4, 4)), (4, 4)))
    module = ready(classes.Module(net, **options))
    module.forward_backward(batch())
    return module.get_outputs() + gradients(module)


def input_without_rows(classes, options, _):
    net = classifier(S.broadcast_mul(S.var("data"), S.var("scale")))
    data = [DataDesc("data", (8, 4)), DataDesc("scale", (1, 4), layout="C")]
    module = classes.Module(net, ["data", "scale"], **options)
    ready(module, data, inputs_need_grad=True)
    given = batch()
    module.forward_backward(DataBatch([*given.data, mx.nd.arange(4)[None]], given.label))
    if classes is mx.mod:  # Stock joins the devices' terms by taking the first.
        parts = module.get_input_grads(False)[1]
        return [sum(part.asnumpy() for part in parts)]
    return module.get_input_grads()[1:]


def executors_run_by_hand(classes, options, _):
    options = {"context": options["context"]}
    module = ready(classes.Module(classifier(), **options), inputs_need_grad=True)
    group, given = module._exec_group, batch()
    for targets, array in zip(group.data_arrays + group.label_arrays, given.data + given.label):
        for rows, target in targets:
            array[rows].copyto(target)
    for executor in group.execs:
        executor.forward(True)
    module.backward()
    return module.get_outputs() + module.get_input_grads() + gradients(module)


def float64_batch(classes, options, _):
    module, given = ready(classes.Module(classifier(), **options)), batch()
    module.forward_backward(DataBatch([given.data[0].astype("float64")], given.label))
    return gradients(module)


def new_weights_between_predictions(classes, options, _):
    net = S.Convolution(S.reshape(S.var("data"), (0, 1, 2, 2)), num_filter=2, kernel=(1, 1))
    net = classifier(S.relu(S.BatchNorm(net)))
    module, found = ready(classes.Module(net, **options), for_training=False), []
    for scale in 1, 3:
        arguments, auxiliary = module.get_params()
        module.set_params({name: array * scale for name, array in arguments.items()}, auxiliary)
        if classes is mx.mod:  # MKLDNN's fused operators would keep the old weights.
            module.bind(module.data_shapes, module.label_shapes, False, force_rebind=True)
        module.forward(batch(), False)
        found.append(module.get_outputs()[0].copy())
    return found


def states_of_a_shared_module(classes, options, _):
    net = classifier(S.var("data") + S.var("memory", shape=(0, 4)))
    first, second = (classes.Module(net, state_names=["memory"], **options) for _ in range(2))
    second.bind(ready(first).data_shapes, first.label_shapes, shared_module=first)
    first.set_states(value=2)
    second.forward(batch(), False)
    return second.get_outputs()


def one_batch_for_each_device(classes, options, _):
    class Parts(mx.io.DataIter):
        provide_data, provide_label = [("data", (8, 4))], [("softmax_label", (8,))]

        def __iter__(self):
            return ([batch(4, seed), batch(4, seed + 1)] for seed in (0, 2))

    module, metric = ready(classes.Module(classifier(), **options)), mx.metric.CrossEntropy()
    if classes is mx.mod:  # Stock's forward takes each part's shape for the whole batch's.
        parts = [table(4, seed=seed) for seed in range(4)]
        data = mx.io.NDArrayIter(*map(np.concatenate, zip(*parts)), 8)
    else:
        data = Parts()
    module.fit(data, eval_metric=metric, optimizer_params=SGD, num_epoch=1)
    return [*weights(module), metric.get()[1]]


def optimizer_states_of_buckets(classes, options, folder):
    def step(seed):
        shapes = {"provide_data": [("data", (8, 4))], "provide_label": [("softmax_label", (8,))]}
        module.forward_backward(batch(seed=seed, bucket_key=seed % 2, **shapes))
        module.update()

    module = classes.BucketingModule(
        lambda _: (classifier(), ["data"], ["softmax_label"]), 0, **options
    )
    ready(module).init_optimizer(optimizer_params=SGD)
    holder = module._buckets[0] if classes is mx.mod else module  # Stock has no such methods.
    step(0)
    holder.save_optimizer_states(str(folder / "states"))
    step(1)
    holder.load_optimizer_states(str(folder / "states"))
    step(3)
    return weights(module)


def second_optimizer(classes, options, _):
    module = ready(classes.Module(classifier(), **options))
    for name in "sgd", "adam":
        module.init_optimizer("local", name, force_init=True)
        module.forward_backward(batch())
        module.update()
    return weights(module)


@pytest.mark.parametrize("keywords", [{}, {"micro_batch": 3}, {"memory_limit": "1G"}], ids=str)
@pytest.mark.parametrize(
    "program",
    [
        second_backward_through_a_whole_stage,
        second_backward_after_a_refill_and_an_update,
        many_axes_and_integers_beside_a_convolution,
        shared_modules_between_their_passes,
        sum_from_an_earlier_stage,
        batch_size_in_a_slice,
        input_without_rows,
        executors_run_by_hand,
        float64_batch,
        new_weights_between_predictions,
        states_of_a_shared_module,
        one_batch_for_each_device,
        optimizer_states_of_buckets,
        second_optimizer,
    ],
)
def test_the_numbers_are_stocks(program, keywords, tmp_path):
    options = {"context": devices("cpu", 2)}
    with steady_stock():
        expected = program(mx.mod, options, tmp_path)
    found = program(mxbridge, {**options, **keywords}, tmp_path)
    assert len(found) == len(expected) > 0
    for pair in zip(found, expected):
        assert_close(*pair)


@pytest.mark.parametrize("is_train", [False, True])
def test_a_second_backward_pass_is_refused_only_if_it_would_draw_again(is_train):
    module = ready(mxbridge.Module(classifier(S.Dropout(S.var("data"), p=0.5))))
    module.forward(batch(), is_train)
    module.backward()
    first = gradients(module)
    if is_train:
        with pytest.raises(ValueError, match="can't repeat its random draws"):
            module.backward()
    else:
        module.backward()
    for pair in zip(gradients(module), first):
        assert_close(*pair)


@pytest.mark.parametrize("keywords", [{}, {"micro_batch": 3}, {"memory_limit": "1G"}], ids=str)
def test_an_array_that_is_output_twice_takes_both_gradients(keywords):
    hidden = S.FullyConnected(S.var("data"), num_hidden=3, no_bias=True)
    module = mxbridge.Module(S.Group([hidden, hidden]), label_names=None, **keywords)
    ready(module, labels=None).forward(DataBatch(batch().data), True)
    first, second = (table(8, (3,), seed)[0] for seed in (1, 2))
    module.backward([mx.nd.array(first), mx.nd.array(second)])
    assert_close(gradients(module)[0], (first + second).T @ batch().data[0].asnumpy())


def test_a_loss_that_is_output_twice_needs_no_gradients():
    found = []
    for classes in mx.mod, mxbridge:
        module = ready(classes.Module(S.Group([classifier()] * 2)))
        module.forward_backward(batch())
        found.append(module.get_outputs() + gradients(module))
    for pair in zip(*found):
        assert_close(*pair)


def test_a_softmax_that_would_ignore_its_gradient_predicts_but_does_not_train():
    net = S.SoftmaxOutput(scores(), name="softmax", out_grad=True)
    module = ready(mxbridge.Module(net), for_training=False)
    module.forward(batch())
    assert_close(module.get_outputs()[0].sum(1), np.ones(8))
    with pytest.raises(ValueError, match=r"out_grad=True.*log_softmax"):
        ready(mxbridge.Module(net))
