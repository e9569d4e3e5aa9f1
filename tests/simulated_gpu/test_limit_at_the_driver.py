"""On MXNet's GPU build, a job stays within its limit, binds, and copies no more than stock."""

import re

import gpu_jobs as jobs
import pytest
from simulator import driver

TWO = {"count": 2}
IGNORING = {"normalization": "valid", "use_ignore": True}


@pytest.mark.parametrize(
    ("name", "rows", "limit", "options"),
    [
        ("dense", 40000, 120, {"kvstore": "device", "optimizer": "own"}),
        ("convolutional", 1000, 200, {"loss": IGNORING, "loss_scope": "batch"}),
        ("convolutional", 400, 300, {"recompute": "auto"}),
        ("recurrent", 1500, 150, {"kvstore": "nccl"}),
    ],
)
def test_a_module_takes_between_half_its_limit_and_its_limit(simulate, name, rows, limit, options):
    # From 20 rows on, the fastest convolution would need 16 times its input.
    settings = {**TWO, "workspace_rows": 20, "workspace_ratio": 16, "rnn_ratio": 1}
    peak = simulate(jobs.fit, name, rows, memory_limit=limit << 20, settings=settings, **options)
    assert limit / 2 <= peak <= limit


@pytest.mark.parametrize(
    ("name", "rows", "limit"), [("dense", 40000, 200), ("recurrent", 1500, 150)]
)
def test_a_micro_batcher_does_too(simulate, name, rows, limit):
    peak = simulate(jobs.gluon_loop, name, rows, memory_limit=limit << 20, settings=TWO)
    assert limit / 2 <= peak <= limit


@pytest.mark.parametrize("limit", [150, 250])
def test_tuning_a_deconvolution_stays_within_the_limit(simulate, limit):
    assert limit / 2 <= simulate(jobs.upsampling, limit << 20, settings={"count": 1}) <= limit


def test_buckets_share_one_limit_and_have_slices_of_their_own(simulate):
    peak, sizes = simulate(jobs.buckets, 4096, memory_limit="80MiB", settings=TWO)
    assert 40 <= peak <= 80
    assert sizes[0] > sizes[1] > sizes[2]


@pytest.mark.parametrize(
    ("job", "limit"),
    [
        (jobs.shared_with_a_predictor, 500),
        (jobs.under_the_launcher, 150),
        (jobs.large_vocabulary, 200),
    ],
)
def test_several_modules_stay_within_one_limit_together(simulate, job, limit):
    assert limit / 2 <= simulate(job, f"{limit}MiB", settings={"count": 1}) <= limit


def test_a_custom_loss_runs_under_a_limit_whose_trials_draw_nothing(simulate):
    peak, undisturbed = simulate(jobs.custom_loss, 40000, memory_limit="100MiB", settings=TWO)
    assert 50 <= peak <= 100
    assert undisturbed


@pytest.mark.parametrize(
    "options",
    [
        {"kvstore": "local"},
        {"kvstore": "device", "frozen": True},
        {"kvstore": "device", "compression_params": {"type": "2bit"}},
        {"kvstore": "nccl"},
    ],
    ids=["local", "frozen", "2bit", "nccl"],
)
def test_a_plan_covers_each_kvstores_buffers(simulate, options):
    planned, peaks = simulate(jobs.plan_and_peaks, settings={"count": 3}, **options)
    assert all(peak <= plan for peak, plan in zip(peaks, planned))
    assert max(peaks) >= 0.7 * max(planned)


def test_auto_reads_what_is_free_also_after_an_earlier_module(simulate):
    taken = simulate(jobs.auto_twice, settings={"count": 1, "mib": 1024, "context_mib": 200})
    assert all(200 + 424 / 2 <= each <= 624 for each in taken)  # cuDNN's code takes 400.


def test_auto_counts_weights_once(simulate):
    # The weights and gradients take 320 of the 400 MiB.
    assert simulate(jobs.auto_beside_large_weights, settings={"count": 1, "mib": 400}) == 64


def test_a_small_nets_plan_stops_at_what_its_kernel_takes(simulate):
    free, limit, largest = simulate(jobs.plans_for_small_nets)
    assert 0.8 * free < limit < free
    assert largest == [65535, 65535 // 35]


def test_recomputing_binds_for_the_model_zoo_and_lowers_the_peak(simulate):
    names = [
        "resnet50_v2",
        "densenet121",
        "inceptionv3",
        "mobilenetv2_1.0",
        "squeezenet1.1",
        "vgg11_bn",
        "alexnet",
    ]
    runs = [("resnet50_v1", 32, False, False), ("resnet50_v1", 32), *((name, 2) for name in names)]
    (whole, _), (recomputed, said), *others = simulate(jobs.zoo_peaks, runs, settings={"count": 1})
    assert recomputed < 0.6 * whole
    assert not [text for text in said if "FUSION" in text]
    assert len(others) == len(names)


def test_for_stock_module_recompute_asks_to_switch_fusion_off(simulate):
    _, said = simulate(jobs.zoo_peak, "alexnet", 2, True)
    assert any("MXNET_USE_FUSION=0" in text for text in said)
    _, said = simulate(jobs.zoo_peak, "resnet50_v2", 2, True, env={"MXNET_USE_FUSION": "0"})
    assert not any("FUSION" in text for text in said)


@pytest.mark.parametrize("options", [{"micro_batch": 22}, {"memory_limit": "60MiB"}])
def test_uneven_slices_neither_bind_nor_wait_nor_allocate(simulate, options):
    assert simulate(jobs.repeated_step, settings=TWO, **options) == [[], 0, 2]


def test_a_metric_gets_its_outputs_on_the_devices(simulate):
    stock, *ours = simulate(jobs.bytes_to_host, settings=TWO)
    assert ours == [stock, stock]


def test_a_gpu_array_is_split_without_the_host(simulate):
    assert simulate(jobs.split_through_host, settings=TWO) == [["gpu(0)", "gpu(1)"], 0]


def test_workers_forked_after_cuda_has_started_stay_on_the_host(simulate):
    assert simulate(jobs.workers_after_cuda, settings=TWO) == 8


SCRIPT = """
import sys
import mxnet as mx
net = mx.sym.var("data")
for _ in range(4):
    net = mx.sym.relu(mx.sym.FullyConnected(net, num_hidden=2048, no_bias=True))
ctx = [mx.gpu(i) for i in range(int(sys.argv[1]))]
rows = 4096 * len(ctx)
module = mx.mod.Module(mx.sym.SoftmaxOutput(net, name="softmax"), context=ctx)
source = mx.io.NDArrayIter(mx.nd.zeros((rows, 2048)), mx.nd.zeros(rows), rows)
module.fit(source, kvstore="device", num_epoch=2, initializer=mx.init.Zero())
mx.nd.waitall()
"""


def test_a_script_that_one_gpu_holds_and_two_do_not_is_cured_by_the_launcher(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)

    def run(*arguments):
        return driver.run(
            [*map(str, arguments)], {"count": 2, "mib": 400}, capture_output=True, text=True
        )

    assert run(script, 1).returncode == 0
    assert "cudaMalloc" in run(script, 2).stderr
    cured = run("-m", "mxbridge", "--memory-limit", "auto", script, 2)
    assert cured.returncode == 0, cured.stderr
    assert "mxbridge: each device runs its 4096 rows" in cured.stderr


def test_the_least_limit_that_a_refusal_names_works(simulate):
    least = int(re.search(r"works is (\d+)KiB", simulate(jobs.mostly_whole, "50M"))[1])
    assert simulate(jobs.mostly_whole, f"{least}KiB") <= least / 1024


def test_the_pool_is_emptied_although_a_worker_is_held_up(simulate):
    assert simulate(jobs.left_in_the_pool_on_a_busy_core, settings={"count": 1}) == 0


@pytest.mark.parametrize("ratio", [1, 4])
def test_sequences_may_grow_beside_temporary_space_that_trials_have_left(simulate, ratio):
    peak, trials = simulate(
        jobs.growing_sequences, "512M", settings={"count": 1, "rnn_ratio": ratio}
    )
    assert peak <= 512
    assert trials <= 1
