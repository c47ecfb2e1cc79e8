PYTHON ?= python3
FAULTS ?= 50
SEED ?= 0
BIN := .venv/bin
TOOLS := .work/tools
export PATH := $(CURDIR)/$(BIN):$(CURDIR)/$(TOOLS)/bin:$(PATH)
# The install compiles nothing, since most of it is never imported. The rest must be compiled once, and not in each rank.
unexport PYTHONDONTWRITEBYTECODE

# Stamps: a target that depends on one installs what it needs.
VENV := .venv/.installed
KUBE := $(TOOLS)/.installed
AZURITE := .work/azurite/.installed
PROMETHEUS := .work/prometheus/.installed
IMAGES := .work/images/.built
CLUSTER_PARTS := $(VENV) $(KUBE) $(IMAGES)

SUDO := sudo --preserve-env env "PATH=$$PATH:/usr/sbin" "HOME=$$HOME" PYTHONDONTWRITEBYTECODE=1 \
	"PYTEST_ADDOPTS=-p no:cacheprovider"
AS_ROOT := $(if $(filter 0,$(shell id -u)),,$(SUDO))
# Ubuntu gives user namespaces to root alone.
WITH_NAMESPACES = $(if $(shell unshare --map-root-user --net true 2>&1),$(AS_ROOT))
CLUSTER := $(AS_ROOT) $(BIN)/python -m hack.cluster --nodes 2 --images $(dir $(IMAGES))
IMAGE_SOURCES := $(shell find crds operator trainer-image sdk -type f -not -name '*.pyc') pyproject.toml constraints.txt

.PHONY: help install demo demo-local test lint test-unit test-control-plane test-e2e shell images dist generate format \
	lane-images lane-others lane-sdk test-unit-sdk test-unit-others pins clean chaos bench bench-operator bench-data \
	bench-recovery test-gpu

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / {printf "%-20s %s\n", $$1, $$2}' Makefile

install: $(VENV) ## Install everything into .venv, at the pinned versions

demo: $(CLUSTER_PARTS) ## Start a two-node cluster, install the chart, train a small model, and try it
	@$(BIN)/python examples/demo/fetch_model.py .work/demo-model
	@echo "Starting a cluster of two nodes"
	@$(CLUSTER) examples/demo/cluster.sh .work/demo-model

demo-local: $(VENV) ## Train a small model as two local nodes, and try it
	@examples/demo/local.sh .work/demo

# Three lanes, since much of the tests is waiting, but one cluster at a time. Threads that spin would take another
# lane's core.
test: ## Everything that CI runs
	OMP_NUM_THREADS=1 $(MAKE) -j3 lane-images lane-others lane-sdk

# The images and then the pod tests are the longest way, so the build goes before all else.
lane-images: HURRY := nice -n -10
lane-images: $(CLUSTER_PARTS) $(PROMETHEUS) test-control-plane
	$(MAKE) -j1 test-e2e

lane-others: $(VENV) $(AZURITE) $(PROMETHEUS)
	nice -n 5 $(MAKE) -j1 lint test-unit-others

# It comes late, since each of its ranks has a session of its own, which `nice` does not hold back.
lane-sdk: $(AZURITE) test-control-plane
	$(MAKE) -j1 test-unit-sdk

lint: $(VENV) ## ruff, mypy, import rules, and drift of generated files
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/python hack/generate.py --check

test-unit: ## The tests that need no cluster, real training included
test-unit-sdk: ARGS += tests/sdk
test-unit-others: ARGS += -o testpaths=tests --ignore=tests/sdk --ignore=tests/control_plane --ignore=tests/e2e \
	--ignore=tests/gpu
test-unit test-unit-others: $(PROMETHEUS)
test-unit test-unit-sdk test-unit-others: $(VENV) $(KUBE) $(AZURITE)
	$(BIN)/pytest $(ARGS)

test-gpu: $(VENV) ## Training on a GPU, which fails without one; it needs a CUDA build of torch
	$(BIN)/pytest tests/gpu $(ARGS)

test-control-plane: $(VENV) $(KUBE) ## The chart and the operator against a real API server
	$(BIN)/python tests/support/tiny_model.py
	$(WITH_NAMESPACES) $(BIN)/python -m hack.cluster $(BIN)/pytest tests/control_plane $(ARGS)

# A KUBECONFIG from the environment is the user's own context, so only one on the command line counts.
ifeq ($(origin KUBECONFIG),command line)
test-e2e: $(VENV) $(KUBE) $(PROMETHEUS)
	FINETUNE_TEST_KUBECONFIG="$(KUBECONFIG)" FINETUNE_TEST_REGISTRY="$(REGISTRY)" $(BIN)/pytest tests/e2e -m "not throwaway" $(ARGS)
else
test-e2e: $(CLUSTER_PARTS) $(PROMETHEUS) ## Jobs in real pods: on a throwaway cluster, or with KUBECONFIG=FILE REGISTRY=PREFIX on yours
	$(BIN)/python tests/support/tiny_model.py
	$(CLUSTER) $(BIN)/pytest tests/e2e $(ARGS)
endif

chaos: $(CLUSTER_PARTS) ## Jobs on a throwaway cluster under FAULTS=50 faults, which SEED=0 chooses
	$(BIN)/python tests/support/tiny_model.py
	$(CLUSTER) env CHAOS_FAULTS=$(FAULTS) CHAOS_SEED=$(SEED) $(BIN)/pytest tests/e2e/test_chaos.py -s --timeout=0

bench: $(VENV) ## Training speed beside the Hugging Face Trainer; needs FINETUNE_DATA; ARGS=--gpu for a GPU
	$(BIN)/python -m benchmarks.training $(ARGS)

bench-operator: $(VENV) $(KUBE) ## The operator beside Kubernetes' Job controller, on a real control plane
	$(WITH_NAMESPACES) $(BIN)/python -m benchmarks.reconciling $(ARGS)

bench-recovery: $(CLUSTER_PARTS) ## The time from a deleted pod to the next training step, in its parts
	@$(BIN)/python examples/demo/fetch_model.py .work/demo-model
	$(CLUSTER) $(BIN)/python -m benchmarks.recovery .work/demo-model

bench-data: $(VENV) ## Time and memory of preparing data, at one and at ten times the rows; needs FINETUNE_DATA
	$(BIN)/python -m benchmarks.preparation

shell: $(CLUSTER_PARTS) ## A shell beside a throwaway cluster, which ends with it
	$(CLUSTER) bash

images: $(IMAGES) ## Build the operator and CPU trainer images into .work/images, with no Docker

dist: $(VENV) $(KUBE) ## Build the wheel, the chart and the install manifest into dist, for the images in REGISTRY=PREFIX
	rm -rf dist
	hack/dist.sh dist "$(REGISTRY)"

generate: $(VENV) ## Write the CRDs, the field reference and the copies of the runtimes
	$(BIN)/python hack/generate.py

format: $(VENV) ## Format the code
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

pins: ## Move constraints.txt to the newest versions that pyproject.toml allows
	hack/update-pins.sh $(PYTHON)

clean: ## Remove all that the other targets made
	$(if $(wildcard .work/images),$(AS_ROOT)) rm -rf .venv .work dist

$(BIN)/pip:
	$(PYTHON) -m venv .venv

$(VENV): pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile -c constraints.txt -e '.[operator,trainer,s3,gcs,azure,mlflow,dev]'
	@touch $@

$(IMAGES): $(IMAGE_SOURCES) hack/build-images.sh | $(BIN)/pip
	@mkdir -p $(@D)
	@$(AS_ROOT) hack/install-node-tools.sh
	@$(AS_ROOT) $(HURRY) hack/build-images.sh $(@D)
	@touch $@

$(KUBE): hack/install-tools.sh
	hack/install-tools.sh "$(CURDIR)/$(TOOLS)"
	@touch $@

$(PROMETHEUS): hack/install-prometheus.sh | $(KUBE)
	hack/install-prometheus.sh $(@D)
	@touch $@

$(AZURITE): | $(KUBE)
	npm install --silent --prefix $(@D) --ignore-scripts --omit=optional --no-audit --no-fund --no-update-notifier \
		azurite@3.37.0
	@touch $@
