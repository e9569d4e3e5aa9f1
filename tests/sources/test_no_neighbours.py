import subprocess
import sys

# Attempts are noted, so that the test means as much where the libraries aren't installed.
USE = """
import sys

asked = set()

class Spy:
    def find_spec(self, name, path=None, target=None):
        asked.add(name.partition(".")[0])

sys.meta_path.insert(0, Spy())
import mxbridge
import mxnet as mx
import numpy as np

rows = np.zeros((6, 2))
for source in (
    mx.io.NDArrayIter(rows, batch_size=4),
    mx.gluon.data.DataLoader(rows, 4),
    [rows[:4], rows[4:]],
):
    merged = mxbridge.merge(source, noise=np.ones)
    assert len(list(mxbridge.DataLoaderIter(merged, label_name="noise", prefetch=1))) == 2
    assert len(list(mxbridge.DataIterLoader(source))) == 2
print(*asked)
"""


def test_importing_and_using_mxbridge_asks_for_no_neighbour():
    done = subprocess.run([sys.executable, "-c", USE], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    asked = set(done.stdout.split())
    assert "mxnet" in asked
    assert not asked & {"deep500", "gluoncv", "gluonnlp", "gluonts", "nnabla", "nvidia", "torch"}
