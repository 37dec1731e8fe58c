PYTHON ?= python3
BIN := .venv/bin
# The Mooncake conversation trace, for the benchmarks that replay it. docs/traces.md says where it is from.
MOONCAKE ?= $(wildcard ../shared/traces/mooncake-conversation.jsonl.gz)

export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: install demo test lint bench clients llamacpp engines routers

install: .venv/.installed

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: install
	mkdir -p reports
	$(BIN)/loadgen generate agents --duration 2400 --size 0.7 -o reports/demo.jsonl
	$(BIN)/loadgen replay reports/demo.jsonl --speed 80 --html reports/demo.html
	$(BIN)/loadgen simulate reports/demo.jsonl --unmarked --markers add --policy demand-only,learned \
		--html reports/demo-unmarked.html

test: .venv/.installed-dev
	tests/fetch-servers.sh
	$(BIN)/pytest -n 3 --dist worksteal

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

bench: install
	tests/fetch-servers.sh
	bench/peers.sh
	$(BIN)/python -m bench.overhead

clients: install
	bench/clients/setup.sh
	bench/clients/isolated.sh $(BIN)/python -m bench.clients

llamacpp: install
	bench/engines/setup.sh llamacpp
	$(BIN)/python -m bench.engines.llamacpp $(if $(MOONCAKE),--mooncake $(MOONCAKE))

# It goes on from the runs saved in reports/engines. On a machine with a GPU, ENGINES=hicache adds HiCache.
engines: install
	$(if $(filter hicache,$(ENGINES)),bench/engines/setup.sh hicache)
	$(if $(filter-out hicache,$(or $(ENGINES),all)),bench/engines/setup.sh all)
	$(BIN)/python -m bench.engines.arms --resume $(ENGINES)

routers: install
	bench/engines/setup.sh smg
	$(BIN)/python -m bench.engines.routers $(MOONCAKE)
