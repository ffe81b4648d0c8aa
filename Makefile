PYTHON ?= python3
BIN := .venv/bin

.PHONY: serve install test test-slow lint loadtest lock check-image

serve: install
	$(BIN)/meanvc serve

install: .venv/installed-base

test test-slow: export PATH := $(CURDIR)/.venv/tools/bin:$(PATH):/usr/sbin
test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow"

test-slow: .venv/installed-dev
	$(BIN)/pytest -m slow

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

URL ?= http://127.0.0.1:8000
loadtest: .venv/installed-loadtest
	$(BIN)/locust -f loadtest/locustfile.py --headless --only-summary -H $(URL) -u 22 -r 5 -t 60 $(ARGS)

# Needs uv. Versions already locked stay, unless ARGS=--upgrade.
LOCK = uv pip compile --quiet --no-header --no-annotate --generate-hashes --only-binary :all: \
	--python-version 3.11 --python-platform x86_64-manylinux_2_36 $(ARGS)
listed = $(PYTHON) -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))$(1), sep='\n')"
lock:
	$(LOCK) pyproject.toml -o requirements/serve.txt
	$(call listed,['build-system']['requires']) | $(LOCK) - -o requirements/build.txt
	$(call listed,['project']['optional-dependencies']['loadtest']) \
		| $(LOCK) - -c requirements/serve.txt -o requirements/loadtest.txt

# Needs root and debootstrap.
check-image: .venv/installed-dev
	$(BIN)/pytest --timeout 1200 tests/deployment/check_image.py

# Kustomize cannot wrap a plain file in a resource.
k8s/overlays/production/alerts.yaml: deploy/prometheus/alerts.yml
	printf '%s\n' '# Made from $< by `make $@`.' 'apiVersion: monitoring.coreos.com/v1' \
		'kind: PrometheusRule' 'metadata:' '  name: meanvc' 'spec:' >$@
	sed 's/^./  &/' $< >>$@

# One stamp for each set of extras, so that serving never installs PyTorch.
.venv/installed-%: pyproject.toml | .venv
	$(BIN)/pip install --quiet --editable ".$(if $(filter base,$*),,[$*])"
	touch $@

.venv:
	$(PYTHON) -m venv $@
