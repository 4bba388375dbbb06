# Every target makes the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
WORKERS ?= 2
BIN := $(VENV)/bin
DIGITS := output/classification/digits/cnn

.PHONY: demo test lint docs reference chaos benchmark gpu wheel

demo: $(VENV)/.installed
	$(BIN)/python tools/main.py --config_file $(DIGITS)/cnn.py --nproc 2 --device cpu
	$(BIN)/python tools/main.py --config_file $(DIGITS)/cnn.py --trainer_mode eval --eval_path $(DIGITS)

test: $(VENV)/.installed
	$(BIN)/python -m pytest -n $(WORKERS) --dist worksteal $(PYTEST_ARGS)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.installed
	$(BIN)/zensical build --clean --strict

reference: $(VENV)/.installed
	$(BIN)/python -m tools.reference

chaos: $(VENV)/.installed
	$(BIN)/python tools/chaos.py --kills 100
	$(BIN)/python tools/chaos.py --kills 30 --model transformer

benchmark: $(VENV)/.installed
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m tools.benchmark

gpu: $(VENV)/.installed
	$(BIN)/python -m pytest --slow -m gpu
	$(BIN)/python -m tools.benchmark --device cuda --rounds 3

wheel: $(VENV)/.installed
	$(BIN)/python -m build --wheel

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet $(PIP_ARGS) --constraint constraints.txt --editable '.[all,test,compatibility,lint,benchmark,docs]'
	touch $@
