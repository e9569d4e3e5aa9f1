"""What is left once a job that held SIGTERM back has ended."""

import contextlib
import os
import signal
import subprocess

import pytest
from support import script

JOB = """
    import multiprocessing, os, signal, time
    import mxnet as mx
    import numpy as np
    from mxnet.gluon.data import ArrayDataset, DataLoader

    def stop(param):
        if (param.epoch, param.nbatch) == (0, 1):
            {stop}
            time.sleep(1)  # Gluon's pools replace the workers that they lost.

    if __name__ == "__main__":
        multiprocessing.set_start_method("{start}")
        rows = ArrayDataset(np.ones((16, 2), "float32"), np.zeros(16, "float32"))
        train, validation = (DataLoader(rows, 4, num_workers=1) for _ in range(2))
        list(train), list(validation)  # Each worker is up, and now waits with its queue's lock.
        time.sleep(0.2)
        {before}
        net = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=2)
        module = mxbridge.Module(mx.sym.SoftmaxOutput(net, name="softmax"))
        module.fit(train, validation, num_epoch=1, batch_end_callback=stop, checkpoint={folder!r})
        print(len(list(train)))
"""


def ending(tmp_path, stop, start="fork", before="pass"):
    """The status and the output. The output ends only when the job's last process does."""
    code = JOB.format(stop=stop, start=start, before=before, folder=str(tmp_path / "job"))
    command = script(tmp_path, code)
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as job:
        try:
            output = job.communicate(timeout=60)[0]
        except subprocess.TimeoutExpired:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
            raise
    return job.returncode, output


@pytest.mark.slow
@pytest.mark.parametrize("start", ["fork", "forkserver"])
def test_sigterm_to_the_whole_group_leaves_a_checkpoint_and_no_process(start, tmp_path):
    stop = "os.killpg(os.getpid(), signal.SIGTERM)"
    assert ending(tmp_path, stop, start) == (-signal.SIGTERM, b"")
    assert list(tmp_path.glob("job/*/checkpoint.json"))


@pytest.mark.slow
def test_a_job_that_handles_sigterm_and_goes_on_keeps_its_loaders_workers(tmp_path):
    handle = "signal.signal(signal.SIGTERM, lambda *_: print('handled'))"
    stop = "signal.raise_signal(signal.SIGTERM)"
    assert ending(tmp_path, stop, before=handle) == (0, b"handled\n4\n")
