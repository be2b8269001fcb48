# The drop-ins, tested beside the real libraries in an environment of their own.
COMPAT := .venv-compat
COMPAT_INSTALL := $(COMPAT)/bin/pip install --quiet --no-deps --no-compile
COMPAT_PYTHON := HF_HUB_DISABLE_TELEMETRY=1 PYTHONDONTWRITEBYTECODE= $(COMPAT)/bin/python

.PHONY: test-compat test-compat-long

# torch takes as long to unpack as all the rest, so a second pip does that in a folder of its own.
$(COMPAT)/ready: pyproject.toml requirements-compat.txt requirements-compat-torch.txt
	$(PYTHON) -m venv --clear $(COMPAT)
	$(COMPAT_INSTALL) --ignore-installed --no-warn-script-location --prefix $(COMPAT)/aside \
	  -r requirements-compat-torch.txt & torch=$$!; \
	  $(COMPAT_INSTALL) -r requirements-compat.txt; status=$$?; wait $$torch && exit $$status
	cp -alf $(COMPAT)/aside/. $(COMPAT) && rm -r $(COMPAT)/aside
	$(COMPAT_INSTALL) --no-build-isolation -e .
	touch $@

# The test cluster has no route out, so the model is fetched here. Meanwhile the largest import is compiled
# once, and not by several ranks at a time. The tests never import most of what is installed.
$(COMPAT)/model-ready: $(COMPAT)/ready
	$(COMPAT_PYTHON) -c "import lightning" & compiling=$$!; \
	  HF_HUB_DISABLE_PROGRESS_BARS=1 $(COMPAT_PYTHON) -c "from huggingface_hub import snapshot_download as get; \
	  get('distilbert/distilgpt2', cache_dir='$(COMPAT)/hub', allow_patterns=['*.json', '*.txt', '*.safetensors']); \
	  from transformers import GPT2LMHeadModel, Trainer"; status=$$?; wait $$compiling && exit $$status
	touch $@

test-compat: $(COMPAT)/model-ready
	$(COMPAT)/bin/pytest -n 3 --dist worksteal -m 'not sites' tests/compat

# The pipelines that wait through real time limits.
test-compat-long: $(COMPAT)/ready
	$(COMPAT)/bin/pytest -m sites tests/compat
