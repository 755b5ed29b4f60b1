PYTHON ?= python3
export HF_HUB_DISABLE_TELEMETRY = 1

.PHONY: demo test test-old lint

demo: .venv/.base
	.venv/bin/python examples/demo.py

test: .venv/.test
	.venv/bin/python -m pytest -n 2 --dist worksteal

# The oldest supported releases of transformers, trl, accelerate, datasets, peft and DeepSpeed.
test-old: .venv-old/.test
	.venv-old/bin/python -m pytest -n 2 --dist worksteal -m "not stackless"

lint: .venv/.test
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

# $(call install,ENVIRONMENT,CONSTRAINTS,EXTRAS)
define install
	$(PYTHON) -m venv $(1)
	$(1)/bin/python -m pip install --quiet --constraint constraints/$(2).txt --editable ".$(3)"
	touch $@
endef

.venv/.base: pyproject.toml constraints/new.txt
	$(call install,.venv,new,)

.venv/.test: pyproject.toml constraints/new.txt
	$(call install,.venv,new,[dev])

.venv-old/.test: pyproject.toml constraints/old.txt
	$(call install,.venv-old,old,[test])
