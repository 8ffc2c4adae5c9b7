# `make TARGET ARGS="--flag value"` passes flags on.
PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
DEV := $(VENV)/.dev-ready
PEERS := .venv-peers

.DEFAULT_GOAL := help
.PHONY: help install demo test lint train-mcr train-siamese eval-oneshot experiments bench

help: ## List these targets
	@awk -F':.*## ' '/^[a-z-]+:.*## /{printf "  make %-14s %s\n", $$1, $$2}' Makefile

$(READY): pyproject.toml requirements.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(DEV): $(READY)
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

$(PEERS)/.ready: experiments/bench/requirements.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/python -m pip install --quiet --requirement $<
	touch $@

install: $(DEV) ## Build the whole environment; other targets build what they need

demo: $(READY) ## Do both jobs on bundled digits, and leave images to try; no download
	@$(BIN)/fewshot $@ $(ARGS)

train-mcr: $(READY) ## Train the H-score model and the log-loss baseline on MNIST
	@$(BIN)/fewshot $@ $(ARGS)

train-siamese: $(READY) ## Train a one-shot encoder on Omniglot
	@$(BIN)/fewshot $@ $(ARGS)

eval-oneshot: $(READY) ## Measure the shipped encoder, or ARGS="--model PATH"
	@$(BIN)/fewshot $@ $(ARGS)

test: $(DEV) ## Run the tests; with FEWSHOT_ARCHIVES set, those on the real data too
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(ARGS)

lint: $(DEV) ## Run Ruff and mypy
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

experiments: $(READY) ## Run what is missing, and write the docs' tables and figures
	@$(BIN)/python -m experiments $(ARGS)

bench: $(READY) $(PEERS)/.ready ## Time this library beside Keras and PyTorch
	@$(BIN)/python -m experiments.bench --peers $(PEERS)/bin/python $(ARGS)
