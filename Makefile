PYTHON ?= $(firstword $(foreach name,python3.11 python3.12 python3.13,$(shell $(name) -c 'print("$(name)")' 2>/dev/null)) python3)
BIN := .venv/bin
READY := .venv/ready
# Set-up compiles no modules, so Python must keep those that it compiles on first use.
unexport PYTHONDONTWRITEBYTECODE
export DENO_NO_UPDATE_CHECK := 1

.PHONY: run figures verify test test-slow lint lab bench notebooks setup lock

run: $(READY)  ## one trace, then the three figures on small settings, into runs/quick/
	$(BIN)/sparse-circuits trace sparse-gpt2 gpt2 --out runs/quick \
		--clean 'When Mary and John went to the store, John gave a drink to' --answer Mary \
		--corrupt 'When Mary and John went to the store, Mary gave a drink to' --wrong-answer John
	$(BIN)/sparse-circuits figures --preset quick

figures: $(READY)  ## the published figures, into figures/
	$(BIN)/sparse-circuits figures explained_effect rankings cumulative_mass head_statistics mechanism chat gallery circuits addition robustness frontier --preset full
	$(BIN)/python tools/tables.py

verify: $(READY)  ## check the committed numbers, and compute a sample of them afresh
	$(BIN)/python tools/verify.py

test: $(READY)  ## tiny models gain nothing from threads, so each core takes its own tests
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

test-slow: $(READY)  ## the tests that take too long for every commit
	$(BIN)/pytest -m slow

lint: $(BIN)/deno
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/deno lint lib
	$(BIN)/deno fmt --check --line-width 100 lib

lab: $(READY)  ## the interactive explorer
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/jupyter lab notebooks/explore.ipynb

bench: $(READY)  ## timings, into benchmarks/results/; run it on an idle machine
	$(BIN)/python benchmarks/calls.py
	$(BIN)/python benchmarks/fast_paths.py
	$(BIN)/python benchmarks/rounding.py
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/edges.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/tracing.py
	$(BIN)/python benchmarks/trace_sizes.py gpt2 sparse-gpt2
	$(BIN)/python benchmarks/tokens.py
	$(BIN)/python tools/tables.py

notebooks: $(READY)  ## refresh the outputs that are committed in notebooks/
	$(BIN)/python tools/refresh_notebooks.py

setup: $(READY)  ## only the environment, and the models that `make run` needs
	$(BIN)/python -c "import sparse_circuits as sc; sc.load_model('sparse-gpt2')"

$(READY): requirements.lock pyproject.toml
	$(PYTHON) tools/install.py
	touch $@

$(BIN)/deno: | $(READY)  ## checks the viewer's script; it is large, so only `make lint` fetches it
	$(BIN)/pip install deno==2.9.9

lock:  ## rewrite requirements.lock; needs uv
	$(PYTHON) tools/lock.py
