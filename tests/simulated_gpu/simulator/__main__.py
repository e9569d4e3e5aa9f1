"""``python -m simulator ARGUMENTS`` is ``python ARGUMENTS`` on simulated GPUs."""

import os
import sys

from . import driver

# The command line gives its settings as variables.
status = driver.run(sys.argv[1:], env=os.environ).returncode
sys.exit(status if status >= 0 else 128 - status)  # A signal, as a shell reports it.
