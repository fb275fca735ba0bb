# Each target sets up what it needs in $(VENV). ARGS goes to pytest, or to `python -m benchmarks`.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet

.PHONY: demo test test-interop lint bench bench-peers wheel clean

demo: $(VENV)/built
	$(BIN)/python examples/eight_schools.py

test: $(VENV)/built $(VENV)/extra-test
	$(BIN)/python -m pytest -n 2 --dist worksteal --doctest-modules tests src \
		--ignore src/fastelbo/interop --ignore tests/interop/random_jax_programs.py $(ARGS)

# Against the real NumPyro, PyMC, Stan, PyTorch and JAX. Without them, `make test` skips these tests.
test-interop: INSTALL += --no-compile  # few of their many modules are ever imported
test-interop: $(VENV)/built $(VENV)/extra-test $(VENV)/extra-test-interop
	$(BIN)/python -m pytest -n 2 --dist loadfile --doctest-modules tests/interop src/fastelbo/interop \
		'tests/test_docs.py::test_page_runs[integrations.md]' $(ARGS)

lint: $(VENV)/built $(VENV)/extra-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/cython-lint csrc  # it runs pycodestyle from the PATH
	$(BIN)/mypy src
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/built $(VENV)/extra-bench
	$(BIN)/python -m pytest benchmarks/bench_calls.py --benchmark-max-time=0.2 --benchmark-min-rounds=3 \
		--benchmark-columns=min,median,rounds --benchmark-name=short $(ARGS)

bench-peers: ARGS ?= --write
bench-peers: $(VENV)/built $(VENV)/extra-bench $(VENV)/extra-peers
	$(BIN)/python -m benchmarks $(ARGS)

# The wheel is built from the sdist. On Linux, auditwheel checks it and gives it a manylinux tag.
wheel: $(VENV)/extra-wheel
	rm -rf dist
	$(BIN)/python -m build
	if [ "$$(uname)" = Linux ]; then \
		PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --wheel-dir dist dist/*-linux_*.whl && rm dist/*-linux_*.whl; fi

clean:
	rm -rf $(VENV) build dist

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# Python files are used in place; the folder csrc is listed so that a deleted file counts as a change.
# The build fetches CMake and Ninja from pip if the machine has none.
$(VENV)/built: pyproject.toml CMakeLists.txt $(wildcard csrc csrc/*) | $(BIN)/pip
	$(INSTALL) --editable .
	@touch $@

# An extra is installed from its list of requirements, since `pip install .[extra]` would build again.
$(VENV)/extra-%: pyproject.toml | $(BIN)/pip
	@$(BIN)/python -c "import tomllib; \
		print(*tomllib.load(open('$<', 'rb'))['project']['optional-dependencies']['$*'], sep='\n')" > $@.txt
	$(INSTALL) --requirement $@.txt
	@touch $@
