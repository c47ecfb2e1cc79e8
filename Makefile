PYTHON ?= python3
BIN := .venv/bin
TOOLS := .work/tools
export PATH := $(CURDIR)/$(BIN):$(CURDIR)/$(TOOLS)/bin:$(PATH)

# Stamps: a target that depends on one installs what it needs.
VENV := .venv/.installed
KUBE := $(TOOLS)/.installed

.PHONY: help install demo-local test lint test-unit test-control-plane generate format pins clean

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "%-20s %s\n", $$1, $$2}' Makefile

install: $(VENV) ## Install everything into .venv, at the pinned versions

demo-local: $(VENV) ## Train a small model as two local nodes, and try it
	@examples/demo/local.sh .work/demo

test: lint test-unit test-control-plane ## Everything that CI runs

lint: $(VENV) ## ruff, mypy, import rules, and drift of generated files
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/python hack/generate.py --check

test-unit: $(VENV) ## The tests that need no cluster, real training included
	$(BIN)/pytest $(ARGS)

test-control-plane: $(VENV) $(KUBE) ## The chart and the operator against a real API server
	$(BIN)/python tests/support/tiny_model.py
	$(BIN)/python -m hack.cluster $(BIN)/pytest tests/control_plane $(ARGS)

generate: $(VENV) ## Write the CRDs, the field reference and the copies of the runtimes
	$(BIN)/python hack/generate.py

format: $(VENV) ## Format the code
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

pins: ## Move constraints.txt to the newest versions that pyproject.toml allows
	hack/update-pins.sh $(PYTHON)

clean: ## Remove all that the other targets made
	rm -rf .venv .work dist

$(VENV): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[operator,trainer,dev]'
	@touch $@

$(KUBE): hack/install-tools.sh
	hack/install-tools.sh "$(CURDIR)/$(TOOLS)"
	@touch $@
