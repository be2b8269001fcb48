# The drop-ins, tested beside the real libraries in an environment of their own.
COMPAT := .venv-compat

.PHONY: test-compat

# The tests import a small part of these packages, so they compile that part themselves: see tests/compat/conftest.py.
$(COMPAT)/ready: pyproject.toml requirements-compat.txt
	$(PYTHON) -m venv $(COMPAT)
	$(COMPAT)/bin/pip install --quiet --no-deps --no-compile -r requirements-compat.txt
	$(COMPAT)/bin/pip install --quiet --no-deps --no-build-isolation -e .
	touch $@

# The test cluster has no route out, so the model is fetched here.
$(COMPAT)/model-ready: $(COMPAT)/ready
	HF_HUB_DISABLE_TELEMETRY=1 HF_HUB_DISABLE_PROGRESS_BARS=1 HF_HUB_CACHE=$(COMPAT)/hub $(COMPAT)/bin/python -c \
	  "from huggingface_hub import snapshot_download as get; \
	  get('distilbert/distilgpt2', allow_patterns=['*.json', '*.txt', '*.safetensors'])"
	touch $@

test-compat: $(COMPAT)/model-ready
	$(COMPAT)/bin/pytest -n 2 --dist worksteal tests/compat
