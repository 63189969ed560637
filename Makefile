PYTHON ?= python3
VENV ?= .venv
BENCH_VENV ?= .venv-bench
LOWEST_VENV ?= .venv-lowest
TORCHTITAN = torchtitan spmd_types torch_checkpointing

.PHONY: test test-slow test-frameworks test-gpu test-tokenizers-1 test-lowest lint docs demo bench

test: $(VENV)/has-dev
	$(VENV)/bin/pytest -n 2 --dist worksteal -m "not frameworks and not slow"

test-slow: $(VENV)/has-dev
	$(VENV)/bin/pytest -n 2 --dist worksteal -m "slow and not frameworks"

test-frameworks: $(VENV)/has-dev
	$(VENV)/bin/pytest -m frameworks

test-gpu: $(VENV)/has-dev
	$(VENV)/bin/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('There is no GPU.')"
	$(VENV)/bin/pytest -m gpu
	$(VENV)/bin/python benchmarks/waiting.py

# transformers rules version 1 out, so it stands in a folder of its own, ahead of the other.
test-tokenizers-1: $(VENV)/has-dev
	$(VENV)/bin/pip install --quiet --no-deps --upgrade --target $(VENV)/tokenizers-1 "tokenizers==1.*"
	PYTHONPATH=$(VENV)/tokenizers-1 $(VENV)/bin/pytest --noconftest tests/stages/test_any_tokenizers.py

test-lowest: $(LOWEST_VENV)/has-lowest
	$(LOWEST_VENV)/bin/pytest -n 2 --dist worksteal -m "not frameworks and not slow" \
		--ignore pipeline/bridges/torchtitan.py

lint: $(VENV)/has-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

docs: $(VENV)/has-dev
	$(VENV)/bin/mkdocs build --strict

demo: $(VENV)/has-core
	$(VENV)/bin/python recipes/sft.py

# corpora.py needs rclone: on the PATH, or as EVENFEED_TEST_RCLONE.
bench: $(BENCH_VENV)/has-bench
	$(BENCH_VENV)/bin/python benchmarks/speed.py
	$(BENCH_VENV)/bin/python benchmarks/tokenizing.py
	$(BENCH_VENV)/bin/python benchmarks/tables.py
	$(BENCH_VENV)/bin/python benchmarks/planning.py
	$(BENCH_VENV)/bin/python benchmarks/scale.py
	$(BENCH_VENV)/bin/python benchmarks/starting.py
	$(BENCH_VENV)/bin/python benchmarks/corpora.py
	$(BENCH_VENV)/bin/python benchmarks/functions.py
	$(BENCH_VENV)/bin/python benchmarks/updates.py
	$(BENCH_VENV)/bin/python benchmarks/images.py
	$(BENCH_VENV)/bin/python benchmarks/formats.py
	$(BENCH_VENV)/bin/python benchmarks/published.py
	$(BENCH_VENV)/bin/python benchmarks/writing.py
	$(BENCH_VENV)/bin/python benchmarks/steering.py
	$(BENCH_VENV)/bin/python benchmarks/choosing.py
	$(BENCH_VENV)/bin/python benchmarks/balancing.py
	$(BENCH_VENV)/bin/python benchmarks/image_chats.py
	$(BENCH_VENV)/bin/python benchmarks/architectures.py
	$(BENCH_VENV)/bin/python benchmarks/chart.py

# $(call install,<environment>,<extras>)
define install
	$(PYTHON) -m venv $(1)
	$(1)/bin/pip install --quiet --constraint constraints.txt --editable ".$(2)"
	touch $@
endef

$(VENV)/has-core: pyproject.toml constraints.txt
	$(call install,$(VENV),)

# torchtitan's bound on datasets rules out that of the other frameworks.
$(VENV)/has-dev: pyproject.toml constraints.txt
	$(call install,$(VENV),[dev])
	$(VENV)/bin/pip install --quiet --no-deps --constraint constraints.txt $(TORCHTITAN)

# litdata brings torchvision, for images only, and that fails to import beside a CPU build of torch.
# Mosaic Streaming's bounds on numpy and transformers rule out those of the other contenders.
$(BENCH_VENV)/has-bench: pyproject.toml constraints.txt
	$(call install,$(BENCH_VENV),[bench])
	$(BENCH_VENV)/bin/pip uninstall --quiet --yes torchvision
	$(BENCH_VENV)/bin/pip install --quiet --no-deps --constraint constraints.txt mosaicml-streaming

# The test tools have no lower bounds, so they are added afterwards.
$(LOWEST_VENV)/has-lowest: pyproject.toml
	$(PYTHON) -m venv $(LOWEST_VENV)
	$(LOWEST_VENV)/bin/pip install --quiet uv
	$(LOWEST_VENV)/bin/python -m uv pip install --quiet --resolution lowest-direct \
		--editable ".[delta,gcs,http,lightning,s3,sentence-transformers,torchdata,trl]"
	$(LOWEST_VENV)/bin/python -m uv pip install --quiet --editable ".[dev]"
	touch $@
