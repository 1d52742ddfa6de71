# Each target installs what it lacks, on Debian 12, Ubuntu 24.04 or later.
#
#   make build        build/bin/sluice and .venv; `cmake --install build` then installs the library
#   make demo         trains a small model on two ranks, with no GPU needed
#   make test         the quick tests, which touch every feature and need no network
#   make test-long    the rest: more cases, long runs, Slurm, installs and models from the hub
#   make test-all     both
#   make wheel        build/wheel/sluice-*.whl, for machines with the same system libraries
#   make lint         formatting and static checks; `make format` mends the formatting
#   make sanitize     the threaded layers' tests under sanitizers; with ENGINE=1, the engine's too
#   make fuzz         the parsers under libFuzzer, each for SECONDS=20
#   make bench        Sluice beside DeepSpeed and FSDP2, on this machine's GPU; WORKLOADS picks some
#   make gpu-bundle   build/gpu-bundle: the programs, for a GPU machine that cannot build them
#   make gpu-test     the GPU tests, from that bundle; it builds and installs nothing
#
# MPICXX and MPIEXEC choose an MPI, and CMAKE_PREFIX_PATH adds places to find libraries in.

BUILD ?= build
# ON, OFF, or AUTO: on if the CUDA 13 toolkit is found.
CUDA ?= AUTO
# A file that includes LibTorch takes up to 2 GiB to compile.
JOBS ?= $(shell awk -v cores=$$(nproc) '/^MemTotal/ { fit = int($$2 / 2^21); \
          print (fit < 1 ? 1 : fit < cores ? fit : cores) }' /proc/meminfo)
CMAKE_FLAGS ?=
PYTHON ?= python3
SECONDS ?= 20

OPTIONS = -DSLUICE_CUDA=$(CUDA) $(if $(MPICXX),-DMPI_CXX_COMPILER=$(MPICXX)) $(CMAKE_FLAGS)

export PYTHON

.PHONY: build demo test test-long test-all wheel lint format sanitize fuzz bench gpu-bundle gpu-test
.PHONY: clean all-targets configure packages
.NOTPARALLEL:

build: configure
	cmake --build $(BUILD) -j $(JOBS) --target bin/sluice libsluice

# A finished run would only be reported as such, so the last one goes first.
demo: build
	rm -rf runs/demo
	scripts/mpirun.sh -n 2 $(BUILD)/bin/sluice train configs/demo.json

# More tests run at once than CI has cores, because they spend much of their time waiting.
CTEST = ctest --test-dir $(BUILD) -j 5 --output-on-failure --no-tests=error
# Without bytecode, every process would compile the package again, and every worker the tests.
PYTEST = SLUICE_BINARY=$(abspath $(BUILD))/bin/sluice PYTHONDONTWRITEBYTECODE= \
         .venv/bin/python -m pytest --dist worksteal --durations 10

test: all-targets
	$(CTEST) -LE long
	HF_HUB_OFFLINE=1 $(PYTEST) -n 3 -m "not long"

test-long: all-targets
	scripts/install-packages.sh slurm
	$(CTEST) -L long
	$(PYTEST) -n 4 -m long

test-all: test test-long

wheel: .venv/.installed
	rm -rf $(BUILD)/wheel
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) CMAKE_ARGS="$(OPTIONS)" .venv/bin/python -m pip wheel . \
	  --no-build-isolation --no-deps --wheel-dir $(BUILD)/wheel

lint:
	$(MAKE) configure BUILD=$(BUILD)-lint CMAKE_FLAGS="$(CMAKE_FLAGS) -DCMAKE_UNITY_BUILD_BATCH_SIZE=0"
	scripts/install-packages.sh lint
	scripts/lint.sh check $(BUILD)-lint $(JOBS)

format: .venv/.installed
	scripts/install-packages.sh lint
	scripts/lint.sh format

sanitize: .venv/.installed
	scripts/sanitize.sh $(BUILD) $(JOBS) core offload dist $(if $(filter 1,$(ENGINE)),optim plan engine)

fuzz: packages
	scripts/install-packages.sh fuzz
	tests/fuzz/run.sh $(BUILD)-fuzz $(JOBS) $(SECONDS)

bench: override CUDA = ON
bench: build
	cmake --build $(BUILD) -j $(JOBS) --target adam_bench attention_bench
	scripts/install-packages.sh bench
	.venv/bin/python -m pip install --quiet --requirement bench/requirements.txt
	rm -rf runs/bench
	PATH=$(abspath .venv/bin):$$PATH SLUICE_BINARY=$(abspath $(BUILD))/bin/sluice \
	  python bench/compare.py $(WORKLOADS)

gpu-bundle: override CUDA = ON
gpu-bundle: all-targets
	scripts/gpu-bundle.sh $(BUILD)

gpu-test:
	scripts/gpu-test.sh $(BUILD)/gpu-bundle $(STEPS)

clean:
	rm -rf $(BUILD) $(BUILD)-lint $(BUILD)-thread $(BUILD)-address $(BUILD)-fuzz build-wheel
	rm -f python/sluice/_engine.*.so

all-targets: configure
	cmake --build $(BUILD) -j $(JOBS)

configure: .venv/.installed
	cmake -S . -B $(BUILD) -G Ninja --log-level=WARNING $(OPTIONS)

.venv/.installed: requirements.txt | packages
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --requirement $<
	echo $(abspath python) > "$$(.venv/bin/python -c 'import site; print(site.getsitepackages()[0])')/sluice.pth"
	touch $@

packages:
	scripts/install-packages.sh build
