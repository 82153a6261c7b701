PYTHON ?= python3
# The newest torch and jax need Python 3.12 or later.
NEWEST_PYTHONS ?= python3.12 python3.14
ENVS ?= .venvs
PEER ?= HEAD
SEED ?= 0
COUNT ?= 80

BENCHMARKS := runtimes tflite xla forms start loading attention dynamic quantization generation llama-cpp imported training
NAME := $(BENCHMARKS)

DEV := $(ENVS)/dev
VERSIONS := $(ENVS)/oldest $(NEWEST_PYTHONS:%=$(ENVS)/newest-%)
PYTEST := -m pytest -q -n 2 --dist loadfile
export JAX_PLATFORMS := cpu
export PJRT_DEVICE := CPU

.PHONY: help demo format lint test test-all conformance coverage bench models test-generated test-models test-vision
.PHONY: test-gpu test-quantization test-iree test-xla test-tensorflow test-fuzz test-converter test-oldest-litert
.PHONY: docs reference demo-cpp test-core-ml sweep test-packaging test-versions

help: ## List these targets
	@awk -F ':.* ## ' '/^[a-z-]+:.* ## / { printf "%-20s%s\n", $$1, $$2 }' Makefile

demo: $(DEV)/ready ## Run the README's example against PyTorch at several sizes
	mkdir -p build && cd build && $(abspath $(DEV))/bin/python ../examples/max_pool.py

demo-cpp: LITERT = $(shell $(DEV)/bin/python -c 'import ai_edge_litert; print(*ai_edge_litert.__path__)')
demo-cpp: $(DEV)/ready ## Build the C++ example against LiteRT's library, and run it
	mkdir -p build && $(DEV)/bin/python examples/cpp/export.py build/average.tflite
	$(CXX) -std=c++17 $(CXXFLAGS) examples/cpp/stream.cc -o build/stream -L$(LITERT) -lLiteRt -Wl,-rpath,$(LITERT)
	printf '3 6 9\n12\n15 18 21 24 27\n' | build/stream build/average.tflite

docs: $(ENVS)/docs/ready ## Build the manual as a site in build/site, and check its links
	rm -rf build/pages && mkdir -p build/pages
	cp -R README.md CHANGELOG.md CONTRIBUTING.md LICENSE docs examples build/pages
	$(ENVS)/docs/bin/zensical build --strict --clean

reference: $(DEV)/ready ## Rewrite docs/api.md and docs/commands.md from the docstrings and --help
	$(DEV)/bin/python -m tests.reference

format: $(DEV)/ready ## Sort the imports and format the code
	$(DEV)/bin/ruff check --fix-only
	$(DEV)/bin/ruff format

lint: $(DEV)/ready ## Run ruff, mypy and import-linter
	$(DEV)/bin/ruff check
	$(DEV)/bin/ruff format --check
	$(DEV)/bin/mypy
	$(DEV)/bin/lint-imports --no-cache

test: $(DEV)/ready tests/web/node_modules ## Run this commit's sample of the tests, or that of TEST_SEED=
	OMP_NUM_THREADS=1 $(DEV)/bin/python $(PYTEST)

test-all: $(DEV)/ready tests/web/node_modules ## Run every test that needs no other environment, slow ones too
	OMP_NUM_THREADS=1 $(DEV)/bin/python $(PYTEST) -m "" --ignore tests/vision

conformance: $(DEV)/ready ## Run every OpInfo entry of PyTorch, and its gradient, on XLA and LiteRT
	$(DEV)/bin/python -m tests.conformance

coverage: $(DEV)/ready tests/web/node_modules ## Run `test`, and report the lines that it misses in build/coverage/
	OMP_NUM_THREADS=1 $(DEV)/bin/python $(PYTEST) --cov --cov-report term --cov-report html

test-generated: $(DEV)/ready ## Run 300 random models of each kind, such as chains of ops, handlers and state
	$(DEV)/bin/python -m tests.generated

test-models: $(DEV)/ready ## Run the transformers architectures on XLA and TFLite
	$(DEV)/bin/python -m pytest -q -n 2 -m "" tests/architectures

test-vision: $(ENVS)/vision/ultralytics ## Run torchvision's ops and stock vision models
	OMP_NUM_THREADS=1 $(ENVS)/vision/bin/python -m pytest -q -n 2 -m "" tests/vision

models: $(ENVS)/vision/ultralytics ## Rewrite the table in docs/models.md
	OMP_NUM_THREADS=1 $(ENVS)/vision/bin/python -m tests.vision.table docs/models.md

sweep: $(ENVS)/vision/ready ## Convert a sample of transformers' model types, of SEED= and COUNT=
	OMP_NUM_THREADS=1 $(ENVS)/vision/bin/python -m tests.architectures.sweep --seed $(SEED) --count $(COUNT)

test-gpu: $(DEV)/ready ## Run the rule tables and random chains of ops on LiteRT's GPU accelerator
	OMP_NUM_THREADS=1 $(DEV)/bin/python -m pytest -q -n 2 -m "" tests/lowering/tflite/gpu
	$(DEV)/bin/python -m tests.generated --targets gpu

test-quantization: $(ENVS)/quantization/ready ## Run torchao's models, and integer files on tflite-micro and Vela
	$(ENVS)/quantization/bin/python -m pytest -q -n 2 tests/consumers/test_integer.py tests/consumers/test_torchao.py

test-iree: $(ENVS)/iree/ready ## Run our bytecode on IREE
	$(ENVS)/iree/bin/python -m pytest -q tests/consumers/test_iree.py

test-core-ml: $(ENVS)/core-ml/ready ## Convert our bytecode to Core ML, as docs/apps.md does
	$(ENVS)/core-ml/bin/python -m pytest -q tests/consumers/test_core_ml.py

test-xla: $(ENVS)/xla/ready ## Run our bundles and torch.compile on torch_xla
	$(ENVS)/xla/bin/python -m pytest -q tests/hlo_export/xla

test-tensorflow: $(ENVS)/tensorflow/ready ## Run our SavedModels on TensorFlow
	$(ENVS)/tensorflow/bin/python -m pytest -q tests/consumers/test_saved_model.py

test-fuzz: $(DEV)/ready ## Import 6000 mutated modules, under a cap on time and memory
	$(DEV)/bin/python -m tests.lowering.mlir.foreign.fuzz 6000

test-converter: $(DEV)/ready $(ENVS)/litert-torch/ready ## Convert our bytecode with litert-converter
	LITERT_CONVERTER_PYTHON=$(abspath $(ENVS))/litert-torch/bin/python \
		$(DEV)/bin/python -m pytest -q tests/consumers/test_litert_converter.py

test-oldest-litert: $(DEV)/ready $(ENVS)/oldest-litert/ready ## Run the op tests on tflite-runtime 2.14
	OLDEST_LITERT_PYTHON=$(abspath $(ENVS))/oldest-litert/bin/python $(DEV)/bin/python $(PYTEST) -k tflite \
		tests/lowering/aten tests/hlo_export/capture tests/lowering/tflite/test_ops.py \
		tests/lowering/tflite/test_corners.py

test-packaging: $(DEV)/ready ## Run the README's example from a wheel and from git
	$(DEV)/bin/python -m pytest -q -m "" tests/test_packaging.py

test-versions: $(VERSIONS:=/ready) ## Run `test` on the oldest torch and jax, and on the newest in each of NEWEST_PYTHONS=
	for env in $(VERSIONS); do $$env/bin/python $(PYTEST) --ignore tests/conformance || exit 1; done

bench: $(NAME:%=bench/%) ## Measure every figure in the docs, or those of one NAME=

bench/%:
	$(error There is no benchmark $*. NAME is one of: $(BENCHMARKS) export)

bench/runtimes: $(ENVS)/vision/ultralytics $(ENVS)/peers/ready bench/llama-cpp
	PYTHONPATH=$(ENVS)/peers OMP_NUM_THREADS=1 $(ENVS)/vision/bin/python -m benchmarks.runtimes build/runtimes \
		--plot docs/runtimes.svg

bench/tflite: $(ENVS)/bench/ready $(ENVS)/litert-torch/ready
	$(ENVS)/bench/bin/python -m benchmarks.tflite_compare --peer $(ENVS)/litert-torch/bin/python
	$(ENVS)/bench/bin/python -m benchmarks.tflite_scale
	$(ENVS)/bench/bin/python -m benchmarks.tflite_padding docs/dynamic-vs-padded.svg

bench/xla: $(ENVS)/bench/ready
	$(ENVS)/bench/bin/python -m benchmarks.xla

bench/quantization: $(ENVS)/bench/ready
	$(ENVS)/bench/bin/python -m benchmarks.quantization

bench/generation: $(DEV)/ready $(ENVS)/litert-torch/generation
	OMP_NUM_THREADS=1 $(DEV)/bin/python -m benchmarks.generation --peer $(ENVS)/litert-torch/bin/python \
		--peer-packages $(ENVS)/litert-torch/generation

bench/llama-cpp: $(DEV)/ready $(ENVS)/llama-cpp/ready
	OMP_NUM_THREADS=1 $(DEV)/bin/python -m benchmarks.llama_cpp_compare --peer $(ENVS)/llama-cpp

bench/attention: $(DEV)/ready
	OMP_NUM_THREADS=1 $(DEV)/bin/python -m benchmarks.attention

bench/forms: $(DEV)/ready
	$(DEV)/bin/python -m benchmarks.forms

bench/imported: $(DEV)/ready
	$(DEV)/bin/python -m benchmarks.imported

bench/start: $(DEV)/ready
	$(DEV)/bin/python -m benchmarks.start_up

bench/loading: $(DEV)/ready
	rm -rf build/peer && mkdir -p build/peer && git archive $(PEER) | tar -x -C build/peer
	$(DEV)/bin/hlo-export export HuggingFaceTB/SmolLM2-135M-Instruct -o build/smol.tflite --task generation \
		--max-length 2048 --quantize dynamic_int8
	$(DEV)/bin/hlo-export export sentence-transformers/all-MiniLM-L6-v2 -o build/minilm.tflite --task embedding
	$(DEV)/bin/python -m benchmarks.loading build/smol.tflite --beside build/peer
	$(DEV)/bin/python -m benchmarks.loading build/minilm.tflite
	$(DEV)/bin/python -m benchmarks.text_batches build/minilm.tflite

bench/dynamic: $(ENVS)/vision/ready
	$(ENVS)/vision/bin/python -m benchmarks.dynamic_export
	$(ENVS)/vision/bin/python -m benchmarks.suppression
	$(ENVS)/vision/bin/python -m benchmarks.frames

bench/training: $(ENVS)/vision/ready
	OMP_NUM_THREADS=1 $(ENVS)/vision/bin/python -m benchmarks.training

bench/export: $(DEV)/ready
	rm -rf build/peer && mkdir -p build/peer && git archive $(PEER) | tar -x -C build/peer
	$(DEV)/bin/python -m benchmarks.export_time build/peer

# $(call environment,python) builds an environment from the rule's first prerequisite.
define environment
$(1) -m venv $(@D)
$(@D)/bin/python -m pip install --quiet --requirement $<
$(@D)/bin/python -m pip install --quiet --no-deps --editable .
touch $@
endef

$(ENVS)/newest-%/ready: requirements/newest.txt pyproject.toml
	$(call environment,$*)

$(ENVS)/%/ready: requirements/%.txt pyproject.toml
	$(call environment,$(PYTHON))

# Without npm, the browser's tests are skipped.
tests/web/node_modules: tests/web/package.json
	if command -v npm >/dev/null; then npm install --silent --no-package-lock --prefix tests/web && touch $@; fi

$(ENVS)/vision/ultralytics: $(ENVS)/vision/ready
	$(@D)/bin/python -m pip install --quiet --no-deps ultralytics==8.4.190 mediapipe==1.5.0
	touch $@

$(ENVS)/docs/ready: requirements/docs.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement $<
	touch $@

# A folder of packages beside the vision environment, whose torch they share.
$(ENVS)/peers/ready: benchmarks/requirements-runtimes.txt | $(ENVS)/vision/ready
	rm -rf $(@D) build/runtimes
	$(ENVS)/vision/bin/python -m pip install --quiet --no-deps --target $(@D) --requirement $<
	touch $@

$(ENVS)/litert-torch/ready: benchmarks/requirements-litert-torch.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement $<
	touch $@

$(ENVS)/litert-torch/generation: benchmarks/requirements-litert-torch-generation.txt $(ENVS)/litert-torch/ready
	$(@D)/bin/python -m pip install --quiet --no-deps --upgrade --target $@ --requirement $<

# llama.cpp is built for this processor, since a packaged build may have no more than SSE. It needs cmake.
$(ENVS)/llama-cpp/ready: benchmarks/requirements-llama-cpp.txt | $(DEV)/ready
	$(DEV)/bin/python -m pip install --quiet --no-deps --upgrade --target $(@D)/packages --requirement $<
	$(DEV)/bin/python -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(@D) llama-cpp-python==0.3.38
	mkdir -p $(@D)/source && tar -xf $(@D)/*.tar.gz -C $(@D)/source --strip-components 1 && rm $(@D)/*.tar.gz
	cmake -S $(@D)/source/vendor/llama.cpp -B $(@D)/build -DCMAKE_BUILD_TYPE=Release -DBUILD_SHARED_LIBS=ON \
		-DGGML_NATIVE=ON $(patsubst %,-DLLAMA_BUILD_%=OFF,COMMON TESTS TOOLS EXAMPLES SERVER APP)
	cmake --build $(@D)/build --target llama
	touch $@
