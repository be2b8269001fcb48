PYTHON ?= python3
BIN := .venv/bin

unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo quick test test-sites test-gpu lint docs lock bench chaos

INSTALL := pip install --quiet --constraint constraints.txt

# The demo needs only torch and nodewise. The other targets add the rest to the same environment.
.venv/demo-ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/$(INSTALL) -e '.[torch]'
	touch $@

.venv/ready: pyproject.toml requirements-dev.txt constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/$(INSTALL) -r requirements-dev.txt
	touch $@ .venv/demo-ready

# Locks the newest versions that requirements-dev.txt allows. torch's builds differ in what they need, so
# their own packages are left out.
lock:
	$(PYTHON) -m venv --clear .venv-lock
	.venv-lock/bin/pip install --quiet -r requirements-dev.txt
	echo '# The versions that development and CI use. `make lock` writes this file.' >constraints.txt
	.venv-lock/bin/pip list --format=freeze --exclude-editable --exclude pip --exclude setuptools \
	  | sed -E 's/\+.*//; /^(nvidia|cuda|triton)/d' >>constraints.txt
	rm -r .venv-lock

demo: .venv/demo-ready
	$(BIN)/python examples/demo.py

quick: .venv/ready
	$(BIN)/pytest -q -n 2 -m 'not (cluster or shell or slow or sites)' --ignore tests/compat

# More workers than cores: many tests spend their time waiting for a node or a time limit.
test: .venv/ready
	$(BIN)/pytest -n 4 --dist worksteal -m 'not sites' --ignore tests/compat

# Some of it: make test-sites SITES='slurm-24.11 torch-2.6' TESTS='tests/sites -x'
test-sites: .venv/ready
	tools/test-sites $(SITES) -- $(TESTS)

# On one real GPU, with a Python that has torch and nodewise's dependencies. It installs nothing.
# Some of it: make test-gpu PYTHON=/path/to/python SCENARIOS='saving restarting'
test-gpu:
	$(PYTHON) tools/gpu_scenarios.py $(SCENARIOS)

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A broken link or anchor is an error. Each build is whole, since a page's links can break while it is unchanged.
docs: .venv/ready
	rm -rf build/site
	$(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir docs . build/site

.venv-bench/ready: pyproject.toml
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install --quiet torch==2.13.0 -e '.[all]' dask-jobqueue datatrove joblib orjson submitit \
	  'opentelemetry-sdk==1.39.*' 'opentelemetry-exporter-otlp-proto-http==1.39.*' nvidia-ml-py defusedxml
	.venv-bench/bin/pip install --quiet --no-deps torchft nvidia-resiliency-ext==0.4.1
	touch $@

.venv-snakemake/ready:
	$(PYTHON) -m venv .venv-snakemake
	.venv-snakemake/bin/pip install --quiet snakemake
	touch $@

# Some of them: make bench ONLY='once start_up'
ONLY ?= $(basename $(notdir $(wildcard benchmarks/*.py)))
bench: .venv-bench/ready .venv-compat/ready
	@set -e; for name in $(ONLY); do \
	  echo "== $$name"; \
	  case $$name in once_peers|loader) env=.venv-compat;; *) env=.venv-bench;; esac; \
	  peer=; [ $$name != pipeline ] || { $(MAKE) .venv-snakemake/ready; peer=.venv-snakemake/bin/snakemake; }; \
	  PATH=$(CURDIR)/$$env/bin:$$PATH python benchmarks/$$name.py $${peer:+$(CURDIR)/$$peer}; \
	done

# Some of them: make chaos SEEDS='17 100-199'
SEEDS ?= 0-499
chaos: .venv/ready
	$(BIN)/python tools/chaos $(SEEDS)

include compat.mk
