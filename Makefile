PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
DEMO := rankscope-runs/demo-$(shell date +%Y%m%d-%H%M%S)

# The tests start thousands of processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: explain demo check test test-slow test-gpu lint backends dashboards bench faults peers launchers compat opentelemetry beside scale soak smoke

# One stamp per extra: `make demo` need not install the test tools.
$(VENV)/.with-%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@

# The variable works around a bug of torch's own, which breaks most gloo restarts.
demo: $(VENV)/.with-demo
	TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 RANKSCOPE_DIR=$(DEMO) $(BIN)/rankscope run \
		--standalone --nproc-per-node 2 --max-restarts 1 examples/train.py --crash-at 120
	@echo
	$(BIN)/rankscope report $(DEMO) --html $(DEMO)/report.html

check: $(VENV)/.with-dev
	$(BIN)/pytest -n 2 -q tests/unit

test: $(VENV)/.with-dev
	$(BIN)/pytest -n 2

test-slow: $(VENV)/.with-dev
	$(BIN)/pytest -n 2 -m slow

test-gpu: $(VENV)/.with-dev
	$(BIN)/pytest -m gpu tests/gpu
	PYTHONPATH=tests $(BIN)/python benchmarks/slowdown_gpu.py
	PYTHONPATH=tests $(BIN)/python benchmarks/faults.py --backend nccl

lint: $(VENV)/.with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

backends:
	.ci/install-backends

dashboards: $(VENV)/.with-dev
	$(BIN)/python collector-config/grafana/generate.py

smoke: $(VENV)/.with-demo
	docker compose up --detach
	$(BIN)/python collector-config/smoke.py

# Logfire pins an older OpenTelemetry, so as a peer it gets an environment of its own.
.venv-logfire:
	$(PYTHON) -m venv $@
	$@/bin/python -m pip install --quiet 'logfire>=4'

.venv-traceml:
	$(PYTHON) -m venv $@
	$@/bin/python -m pip install --quiet torch==2.13.0 numpy traceml-ai==0.5.0

bench faults peers scale soak: export PYTHONPATH := tests

bench: $(VENV)/.with-dev .venv-logfire .venv-traceml
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/steps.py
	$(BIN)/python benchmarks/slowdown.py
	$(BIN)/python benchmarks/pauses.py
	$(BIN)/python benchmarks/log_records.py
	$(BIN)/python benchmarks/startup.py
	$(BIN)/python benchmarks/footprint.py
	$(BIN)/python benchmarks/stock.py
	$(BIN)/python benchmarks/rows.py

faults: $(VENV)/.with-dev
	$(BIN)/python benchmarks/faults.py
	$(BIN)/python benchmarks/faults.py --tasks --seed 1
	$(BIN)/python benchmarks/stragglers.py

# It needs what `make launchers` needs.
explain: .venv-launchers
	for each in torchrun srun mpirun deepspeed; do \
		PYTHONPATH=tests $</bin/python benchmarks/explain_faults.py --launcher $$each || exit; done
	PYTHONPATH=tests $</bin/python benchmarks/explain_fuzz.py
	PYTHONPATH=tests $</bin/python benchmarks/explain_speed.py

.venv-peers:
	$(PYTHON) -m venv $@
	$@/bin/python -m pip install --quiet torch==2.13.0 numpy nvidia-resiliency-ext==0.4.1

peers: $(VENV)/.with-dev .venv-peers
	$(BIN)/python benchmarks/peers.py

# Other releases of torch, as conda-forge builds them for the CPU. It needs micromamba.
.venv-torch-%:
	micromamba create -q -y -p $(CURDIR)/$@ -c conda-forge python=3.11 pip 'pytorch=$*.*=cpu_generic*'
	$@/bin/python -m pip install --quiet --editable . pytest pytest-timeout pytest-xdist hypothesis playwright

.venv-launchers:
	$(PYTHON) -m venv $@
	$@/bin/python -m pip install --quiet --editable '.[dev]' 'ray[train]' deepspeed

# It also needs Debian's slurmctld, slurmd, slurm-client, munge and openmpi-bin.
launchers: .venv-launchers
	REQUIRE_BACKENDS=1 $</bin/python -m pytest -q -m launchers tests/launchers

compat: .venv-torch-2.4 .venv-torch-2.7 .venv-torch-2.9
	for each in $^; do $$each/bin/python -m pytest -q -m compat tests/jobs || exit; done
	$(MAKE) opentelemetry beside launchers

# The oldest release of OpenTelemetry that pyproject.toml allows, and the newest there is.
OTEL_oldest := ==$(shell sed -n 's/.*"opentelemetry-sdk>=\([0-9.]*\),.*/\1/p' pyproject.toml)
OTEL_newest :=
OTEL_TESTS := $(addprefix tests/processes/test_,delivery.py destinations.py opentelemetry.py) \
	$(addprefix tests/unit/test_,encoding.py masking.py prof.py values.py)

opentelemetry: opentelemetry-oldest opentelemetry-newest

opentelemetry-%:
	$(PYTHON) -m venv .venv-otel-$*
	.venv-otel-$*/bin/python -m pip install --quiet --no-compile --upgrade --editable . \
		$(addsuffix $(OTEL_$*),opentelemetry-sdk opentelemetry-exporter-otlp) torch==2.13.0 numpy \
		pytest pytest-timeout pytest-xdist hypothesis mypy h2 trustme cramjam rotel==0.0.1a15
	.venv-otel-$*/bin/python -m pytest -q -n 2 $(OTEL_TESTS)

# Installing rankscope must leave these tools, and all that they installed, at their versions.
beside:
	$(PYTHON) -m venv --clear .venv-beside
	.venv-beside/bin/python -m pip install --quiet --no-compile logfire mlflow 'ray[default]' wandb
	.venv-beside/bin/python tests/beside.py

soak: $(VENV)/.with-dev
	$(BIN)/python benchmarks/soak.py

scale: $(VENV)/.with-dev
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/commands.py
