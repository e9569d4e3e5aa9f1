# Each target makes its own virtual environment under .venv/, and reuses it afterwards.
#   make test PYTHON=python3.13 ARGS=tests/samplers
#   make test-all WORKERS=0                           in one process, as a debugger needs
#   make simulate ARGS='train.py --epochs 1'          see tests/simulated_gpu/README.rst

PYTHON ?= python3
VERSION := $(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])')
ifeq ($(VERSION),)
$(error $(PYTHON) does not run. Name Python 3.8 or later: make PYTHON=/path/to/python)
endif
VENV := .venv/$(VERSION)
WORKERS ?= auto
PYTEST = -m pytest --numprocesses $(WORKERS) --maxprocesses 8 --dist worksteal
SIMULATOR = PYTHONPATH=tests/simulated_gpu $(<D)/bin/python -m simulator

# uv is the faster installer, where there is one. It leaves compiling to the first import.
unexport PYTHONDONTWRITEBYTECODE
UV ?= $(shell command -v uv)
ifeq ($(UV),)
CREATE = $(PYTHON) -m venv $(@D)
INSTALL = $(@D)/bin/python -m pip install -qq
else
CREATE = $(PYTHON) -m venv --without-pip $(@D)
INSTALL = $(UV) pip install --quiet --python $(@D)/bin/python
endif

.PHONY: example test test-all test-simulated-gpu simulate docs

example: $(VENV)-examples/ready
	$(<D)/bin/python examples/digits.py

test: $(VENV)-test/ready
	$(<D)/bin/python $(PYTEST) -m "not slow" $(ARGS)

test-all: $(VENV)-test/ready
	$(<D)/bin/python $(PYTEST) $(ARGS)

test-simulated-gpu: $(VENV)-simulated-gpu/ready
	$(SIMULATOR) $(PYTEST) -o testpaths=tests/simulated_gpu $(ARGS)

simulate: $(VENV)-simulated-gpu/ready
	@$(SIMULATOR) $(ARGS)

docs: $(VENV)-docs/ready
	$(<D)/bin/python -m sphinx -W -q docs docs/_build

# The folder's suffix names the extra. MXNet's own step does something only from Python 3.13 on,
# where the cpu extra has to leave it out. The import then names any missing system library.
$(VENV)-%/ready: setup.cfg
	$(CREATE)
	$(INSTALL) --editable '.[cpu,$*]'
	$(INSTALL) --no-deps mxnet==1.9.1
	$(@D)/bin/python -c 'from mxbridge import DataLoaderIter'
	touch $@

# Not the cu117 extra: the simulator stands in for its 4 GB of NVIDIA's libraries.
$(VENV)-simulated-gpu/ready: setup.cfg tests/simulated_gpu/requirements.txt
	$(CREATE)
	$(INSTALL) --editable . --requirement tests/simulated_gpu/requirements.txt
	$(INSTALL) --no-deps mxnet-cu117==1.9.1
	touch $@
