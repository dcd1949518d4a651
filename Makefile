PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow test-ray lint

demo: .venv/installed
	$(BIN)/agentsdk train examples/multi_agent/quickstart.toml

test: .venv/ready
	$(BIN)/pytest -m "not slow and not ray"

# A real chat model, a real vLLM, a browser, several processes.
test-slow: .venv/ready
	$(BIN)/pytest -m "slow and not ray" $(ARGS)

# ISOLATE is a command that leaves its child no network but loopback. Without one, these skip.
test-ray: .venv/ready
	$(ISOLATE) $(BIN)/pytest -m ray

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The package alone, which is all that the demo needs.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

# The package with all that its tests need.
.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch .venv/installed $@
