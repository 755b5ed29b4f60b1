PYTHON ?= python3
export HF_HUB_DISABLE_TELEMETRY = 1
export WANDB_MODE = offline

.PHONY: demo test test-slow test-old test-middle test-unsloth test-trackers lint docs

SHORT_SUITE = tests/stacks tests/upstream tests/test_as_stock.py tests/checks/data/test_preparation.py \
	tests/checks/data/test_rows.py tests/checks/data/test_other_trainers.py tests/checkpoints/test_rollback.py \
	tests/step/test_data_supply.py tests/guard/test_logs.py tests/step/test_cost.py

QUICK = tests/step tests/curves tests/data tests/report tests/upstream tests/checkpoints/test_save.py \
	tests/checkpoints/test_rollback.py tests/checks/test_own_checks.py tests/checks/data/test_rows.py tests/test_as_stock.py \
	tests/test_config.py tests/test_docs.py tests/test_formats.py tests/guard/test_journal.py tests/test_structure.py

demo: .venv/.base
	.venv/bin/python examples/demo

test: .venv/.test
	.venv/bin/python -m pytest -n 2 --dist worksteal $(QUICK)

test-slow: .venv/.test
	.venv/bin/python -m pytest -n 2 --dist worksteal $(addprefix --ignore=,$(QUICK)) $(OPTIONS)

# The oldest supported releases of torch, transformers, trl, accelerate, datasets, peft and DeepSpeed.
test-old: .venv-old/.test
	.venv-old/bin/python -m pytest -n 2 --dist worksteal -m "not stackless" $(OPTIONS)

# A stack from between the two, whose trl truncates in the collator.
test-middle: .venv-middle/.test
	.venv-middle/bin/python -m pytest -n 2 --dist worksteal -m "not stackless" $(SHORT_SUITE)

# Unsloth's own trainers, on the CPU and without its kernels.
test-unsloth: .venv-unsloth/.test
	.venv-unsloth/bin/python -m pytest -p tests.stacks.unsloth_on_cpu tests/stacks/test_unsloth.py

# The real clients of MLflow and trackio, offline.
test-trackers: .venv-trackers/.test
	.venv-trackers/bin/python -m pytest tests/guard/test_news.py -k "mlflow or trackio"

docs: .venv/.test
	.venv/bin/python -m kit.manual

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

# These hold only the packages that differ, and take the rest from .venv.
.venv-middle/.test .venv-unsloth/.test .venv-trackers/.test: .venv-%/.test: constraints/%.txt .venv/.test
	$(PYTHON) -m venv .venv-$*
	.venv/bin/python -c "import site; print(f'import site; site.addsitedir({site.getsitepackages()[0]!r})')" \
		> $$(echo .venv-$*/lib/python*/site-packages)/base.pth
	.venv-$*/bin/python -m pip install --quiet --no-deps --requirement $<
	touch $@
