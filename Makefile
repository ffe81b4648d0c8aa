PYTHON ?= python3
BIN := .venv/bin

.PHONY: serve install test lint loadtest

serve: install
	$(BIN)/meanvc serve

install: .venv/installed-base

test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

URL ?= http://127.0.0.1:8000
loadtest: .venv/installed-loadtest
	$(BIN)/locust -f loadtest/locustfile.py --headless --only-summary -H $(URL) -u 22 -r 5 -t 60 $(ARGS)

# One stamp for each set of extras, so that serving never installs PyTorch.
.venv/installed-%: pyproject.toml | .venv
	$(BIN)/pip install --quiet --editable ".$(if $(filter base,$*),,[$*])"
	touch $@

.venv:
	$(PYTHON) -m venv $@
