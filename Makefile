# Every target makes the environment that it needs in $(VENV). `demo`, `serve` and `test` need only Python and a C compiler.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PROMPT ?= Explain in three sentences why the sky is blue.
C_FILES := $(shell find native -name "*.[ch]" -o -name "*.cpp")

.PHONY: demo serve test test-slow lint legs fuzz verifier installs golden clean
.NOTPARALLEL:

demo: $(VENV)/.package
	$(BIN)/intattn generate "$(PROMPT)"

serve: $(VENV)/.package $(VENV)/.extra-serve
	$(BIN)/intattn serve $(ARGS)

test: $(VENV)/.package $(VENV)/.extra-test $(VENV)/.extra-serve
	$(BIN)/python -m pytest -n 2 --dist worksteal -m 'not slow' $(ARGS)

test-slow: $(VENV)/.package $(VENV)/.extra-browser $(VENV)/.extra-test $(VENV)/.extra-serve
	$(BIN)/python -m pytest -n 2 -m slow $(ARGS)

lint: $(VENV)/.package $(VENV)/.extra-lint $(VENV)/.extra-serve
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy native
	$(BIN)/clang-format --dry-run --Werror $(C_FILES)

legs: $(VENV)/.package $(VENV)/.extra-legs
	$(BIN)/python native/checks/legs.py $(ARGS)

fuzz: $(VENV)/.package
	$(BIN)/python native/checks/fuzz.py $(ARGS)

verifier:
	$(PYTHON) native/verifier/build.py build/verifier.html

installs: $(VENV)/.package
	bash .ci/installs $(BIN)/python

golden: $(VENV)/.package
	$(BIN)/python -m intattn.golden.regenerate golden
	$(BIN)/python docs/attention-rowsites/layer.py --pin

clean:
	rm -rf $(VENV) build dist

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.package: pyproject.toml native/CMakeLists.txt native/tools/binding.py $(C_FILES) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	touch $@

# An extra's requirements alone, since asking pip for `.[extra]` would compile the library again.
$(VENV)/.extra-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -c "import tomllib; \
	    print(*tomllib.load(open('$<', 'rb'))['project']['optional-dependencies']['$*'], sep='\n')" > $@.txt
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --requirement $@.txt
	touch $@
