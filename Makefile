PYTHON ?= python3
OUT ?= runs/racing
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python .venv --constraint constraints.txt --editable

.PHONY: train test test-slow test-gpu lint

train: .venv/installed
	$(BIN)/mindseye train racing --out $(OUT)

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-slow: .venv/installed-dev
	$(BIN)/pytest -m slow

# The gpu extra needs an older NumPy than the other tests use, so it has a virtual environment of its own.
test-gpu: .venv-gpu/installed
	.venv-gpu/bin/python -c "import torch; assert torch.cuda.is_available(), 'PyTorch finds no CUDA GPU'"
	.venv-gpu/bin/pytest --numprocesses 4 tests/test_cuda.py

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# uv unpacks PyTorch's gigabytes far faster than pip does.
$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt uv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) '.[dev]'
	@# Box2D has no wheel for this Python. Without a C++ compiler, the tests that compare with it skip.
	if command -v $(CXX) >/dev/null; then \
		$(BIN)/uv pip install --quiet --python .venv --constraint constraints.txt swig && \
		PATH="$(CURDIR)/$(BIN):$$PATH" CFLAGS="-O0 -g0" CXXFLAGS="-O0 -g0" $(INSTALL) '.[box2d]'; \
	fi
	touch $@

.venv-gpu/installed: pyproject.toml constraints.txt | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python .venv .venv-gpu
	$(BIN)/uv pip install --quiet --python .venv-gpu --constraint constraints.txt --editable '.[gpu]' pytest-xdist
	touch $@
