PYTHON ?= python3
UV := $(if $(shell command -v uv),uv,.uv/bin/uv)
BOOTSTRAP := $(filter .uv/%,$(UV))
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: demo test lint docs install lock

# To save time, the demo skips late steps and the verdict on unseen targets.
demo: $(INSTALLED)
	$(BIN)/python cli.py evict --strategy age --steps 12
	$(BIN)/python cli.py unlearn --method qrou --at 2,4,6,15 --max-unseen 0
	$(BIN)/python cli.py compare

test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(INSTALLED)
	$(BIN)/python -m docs.generate_reference

install: $(INSTALLED)

# Upgrades every dependency in pyproject.toml to its latest release.
lock: | $(BOOTSTRAP)
	$(UV) pip compile pyproject.toml --quiet --universal --all-extras --group dev --upgrade \
		--no-annotate --custom-compile-command "make lock" --output-file requirements.txt

# Without --compile-bytecode, the first import of torch and transformers compiles them serially.
$(INSTALLED): requirements.txt .venv/pyvenv.cfg | $(BOOTSTRAP)
	$(UV) pip install --quiet --compile-bytecode --python .venv --requirements requirements.txt
	touch $@

# uv downloads the interpreter in .python-version if it is not installed.
.venv/pyvenv.cfg: .python-version | $(BOOTSTRAP)
	$(UV) venv --quiet --clear .venv

# Runs outside the checkout, where a pyenv shim would require the version in .python-version.
# Distributions package pip and venv separately, and either one is sufficient.
.uv/bin/uv:
	cd / && { $(PYTHON) -m pip install --quiet --upgrade --target "$(CURDIR)/.uv" uv || \
		{ $(PYTHON) -m venv "$(CURDIR)/.uv" && "$(CURDIR)/.uv/bin/pip" install --quiet uv; }; }
