PYTHON ?= python3
FAULTS ?= 100
SEED ?= 0
BIN := .venv/bin
TOOLS := .work/tools
export PATH := $(CURDIR)/$(BIN):$(CURDIR)/$(TOOLS)/bin:$(PATH)
# The install compiles nothing, since most of it is never imported. The rest must be compiled once, and not in each rank.
unexport PYTHONDONTWRITEBYTECODE

# Tools, wheels and image layers outlive a checkout. Each folder is named by the hash of the file that pins its content.
CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/finetune-operator
pinned_by = $(CACHE)/$(1)-$(shell cat $(2) | cksum | cut -d' ' -f1)
# $(call cached,FOLDER,COMMAND): runs the command unless it has filled the folder before, and links the target there.
cached = { test -e $(1)/.installed || $(2); } && touch $(1)/.installed && mkdir -p .work && rm -rf $(@D) && ln -s $(1) $(@D)

# Stamps: a target that depends on one installs what it needs.
VENV := .venv/.installed
KUBE := $(TOOLS)/.installed
AZURITE_VERSION := 3.37.0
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
# A machine with a GPU has a torch that suits its driver, so nothing is installed there.
FROM_SOURCE := PYTHONPATH=$(subst $() ,:,$(abspath crds operator trainer-image sdk))$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON)
IMAGE_SOURCES := $(shell find crds operator trainer-image sdk -type f -not -name '*.pyc') pyproject.toml constraints.txt

.PHONY: help install demo demo-local test lint test-unit test-integration test-servers test-control-plane test-e2e shell \
	images dist generate format pins clean chaos bench bench-check bench-gpu bench-operator bench-data bench-recovery bench-start test-gpu test-oldest test-stand-in-gpu system-packages

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / {printf "%-20s %s\n", $$1, $$2}' Makefile

install: $(VENV) ## Install everything into .venv, at the pinned versions

demo: $(CLUSTER_PARTS) ## Start a two-node cluster, install the chart, train a small model, and try it
	@$(BIN)/python examples/demo/fetch_model.py .work/demo-model
	@echo "Starting a cluster of two nodes"
	@$(CLUSTER) examples/demo/cluster.sh .work/demo-model

demo-local: $(VENV) ## Train a small model as two local nodes, and try it
	@examples/demo/local.sh .work/demo

test: $(VENV) ## Lint, types, and every test that needs only Python
	$(MAKE) -j2 lint test-unit

# The pod tests have deadlines, so they get the machine to themselves.
test-integration: $(VENV) $(KUBE) system-packages ## The tests with servers, a control plane and pods; needs root, conda, npm and apt
	$(MAKE) -j3 images test-servers test-control-plane test-oldest test-stand-in-gpu
	$(MAKE) test-e2e

lint: $(VENV) ## ruff, mypy, import rules, and drift of generated files
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/python hack/generate.py --check

# Threads that spin would take another worker's core.
test-unit: $(VENV) ## The tests of `make test`, real training on several processes included
	OMP_NUM_THREADS=1 $(BIN)/pytest -m "not integration" -n 3 --dist worksteal $(ARGS)

test-servers: $(VENV) $(KUBE) $(AZURITE) $(PROMETHEUS) system-packages ## The tests with buckets, MLflow, Helm, a browser, or several processes for each task
	OMP_NUM_THREADS=1 $(BIN)/pytest -m integration -n 2 --dist loadfile $(ARGS)

test-gpu: ## Training on a GPU, with this machine's own torch and no network; it fails without a GPU
	$(FROM_SOURCE) -m pytest tests/gpu -n 4 $(ARGS)

test-stand-in-gpu: $(VENV) system-packages ## Every task's CUDA path, on a stand-in device; needs g++
	OMP_NUM_THREADS=1 $(BIN)/pytest -p stand_in_gpu tests/stand_in_gpu $(ARGS)

test-control-plane: $(VENV) $(KUBE) ## The chart and the operator against a real API server
	$(BIN)/python tests/support/tiny_model.py
	$(WITH_NAMESPACES) $(BIN)/python -m hack.cluster $(BIN)/pytest tests/control_plane \
		--ignore tests/control_plane/test_oldest.py $(ARGS)

test-oldest: $(VENV) $(KUBE) ## The chart and the rules for edits on the oldest Kubernetes that the chart names
	$(WITH_NAMESPACES) env "PATH=$(CURDIR)/$(TOOLS)/oldest/bin:$$PATH:/usr/sbin" $(BIN)/python -m hack.cluster $(BIN)/pytest \
		tests/control_plane/test_oldest.py tests/control_plane/test_edits.py -k "not helm" $(ARGS)

# A KUBECONFIG from the environment is the user's own context, so only one on the command line counts.
ifeq ($(origin KUBECONFIG),command line)
test-e2e: $(VENV) $(KUBE) $(PROMETHEUS)
	FINETUNE_TEST_KUBECONFIG="$(KUBECONFIG)" FINETUNE_TEST_REGISTRY="$(REGISTRY)" $(BIN)/pytest tests/e2e -m "not throwaway" $(ARGS)
else
test-e2e: $(CLUSTER_PARTS) $(PROMETHEUS) ## Jobs in real pods: on a throwaway cluster, or with KUBECONFIG=FILE REGISTRY=PREFIX on yours
	$(BIN)/python tests/support/tiny_model.py
	$(CLUSTER) $(BIN)/pytest tests/e2e $(ARGS)
endif

chaos: $(CLUSTER_PARTS) ## Jobs on a throwaway cluster under FAULTS=100 faults, which SEED=0 chooses
	$(BIN)/python tests/support/tiny_model.py
	$(CLUSTER) env CHAOS_FAULTS=$(FAULTS) CHAOS_SEED=$(SEED) $(BIN)/pytest tests/e2e/test_chaos.py -s --timeout=0 $(ARGS)

bench: $(VENV) ## Training speed beside the Hugging Face Trainer and TRL; needs FINETUNE_DATA
	$(BIN)/python -m benchmarks.training $(ARGS)

bench-gpu: ## The same on a GPU, with this machine's own torch, and no network or data
	$(FROM_SOURCE) -m benchmarks.training --gpu $(ARGS)

bench-operator: $(VENV) $(KUBE) ## The operator beside Kubernetes' Job controller, on a real control plane
	$(WITH_NAMESPACES) $(BIN)/python -m benchmarks.reconciling $(ARGS)

bench-recovery: $(CLUSTER_PARTS) ## The time from a fault to the next training step, beside the previous release
	@$(BIN)/python examples/demo/fetch_model.py .work/demo-model
	$(CLUSTER) $(BIN)/python -m benchmarks.recovery .work/demo-model

bench-start: $(VENV) ## The time from `finetune run` to the first step, beside the previous release
	$(BIN)/python -m benchmarks.start $(ARGS)

bench-check: $(VENV) ## What `finetune check` expects, beside what the run then takes; needs FINETUNE_DATA
	$(BIN)/python -m benchmarks.check $(ARGS)

bench-data: $(VENV) ## Time and memory of preparing data, beside `datasets` and the previous release; needs FINETUNE_DATA
	$(BIN)/python -m benchmarks.preparation $(ARGS)

shell: $(CLUSTER_PARTS) ## A shell beside a throwaway cluster, which ends with it
	$(CLUSTER) bash

images: $(IMAGES) ## Build the operator's image and the trainers' for CPUs into .work/images, with no Docker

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

clean: ## Remove all that the other targets made, apart from CACHE
	$(if $(wildcard .work/images),$(AS_ROOT)) rm -rf .venv .work dist

system-packages:
	@{ command -v g++ && command -v chromedriver; } >/dev/null || $(AS_ROOT) sh -c \
		'apt-get update -qq && apt-get install -qqy g++ chromium chromium-driver fonts-dejavu-core'

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# uv installs in a fraction of pip's time. pip installs torch, since its settings choose between the CPU and CUDA builds.
$(VENV): pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --no-deps -c constraints.txt uv torch
	index=$${PIP_INDEX_URL:-$$($(BIN)/pip config get global.index-url 2>/dev/null)}; \
	$(BIN)/uv pip install --quiet --native-tls --python $(BIN)/python $${index:+--default-index "$$index"} \
		-c constraints.txt -e '.[operator,trainer,onnx,mpi,mlx,s3,gcs,azure,mlflow,dev]'
	@touch $@

$(IMAGES): $(IMAGE_SOURCES) hack/build-images.sh | $(BIN)/pip
	@mkdir -p $(@D)
	@$(AS_ROOT) hack/install-node-tools.sh
	@$(AS_ROOT) hack/build-images.sh $(@D) $(call pinned_by,images,constraints.txt)
	@touch $@

$(KUBE): FOLDER = $(call pinned_by,tools,hack/install-tools.sh)
$(KUBE): hack/install-tools.sh
	$(call cached,$(FOLDER),hack/install-tools.sh $(FOLDER))

$(PROMETHEUS): FOLDER = $(call pinned_by,prometheus,hack/install-prometheus.sh)
$(PROMETHEUS): hack/install-prometheus.sh | $(KUBE)
	$(call cached,$(FOLDER),hack/install-prometheus.sh $(FOLDER))

$(AZURITE): FOLDER = $(CACHE)/azurite-$(AZURITE_VERSION)
$(AZURITE): | $(KUBE)
	$(call cached,$(FOLDER),npm install --silent --prefix $(FOLDER) --ignore-scripts --omit=optional --no-audit \
		--no-fund --no-update-notifier azurite@$(AZURITE_VERSION))
