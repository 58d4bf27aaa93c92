PYTHON ?= python3
VENV ?= .venv
NEW_PYTHON ?= python3.14
BIN := $(VENV)/bin
READY := $(VENV)/.ready

# Installs a separate build of the package into build/<target>, with this environment's tools.
PIP_BESIDE = $(BIN)/pip install --quiet --no-deps --no-cache-dir --upgrade
SIDE_BUILD = $(PIP_BESIDE) --no-build-isolation --target build/$@ .
SIDE_KERNEL = PARTITION_KERNEL_LIBRARY=$(CURDIR)/build/$@/partition/kernels/libpartition_cpu.so

QUICK_TESTS = accelerators/test_lowering.py cli/test_commands.py data \
	interop kernels/test_choice.py runtime/test_communication.py runtime/test_network.py storage \
	training/test_loop.py training/test_step.py training/test_sparse_inputs.py \
	runtime/test_export.py runtime/test_narrow.py tracing

.PHONY: install demo test test-slow test-sweep test-all browser lint sanitize clang cross no-compiler \
	installs newest compile-cuda compile-tpu gpu benchmark

install: $(READY)

$(READY): pyproject.toml CMakeLists.txt $(wildcard partition/kernels/*/*.cc partition/kernels/*/*.h)
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps nequix==0.4.5 # whose own requirements include CUDA
	touch $@

demo: $(READY)
	$(BIN)/partition plan digits --devices 2
	$(BIN)/partition train digits --data digits --replicas 2 --devices 2 \
		--out runs/demo-$$(date +%Y%m%d-%H%M%S)

test: $(READY)
	$(BIN)/pytest -q -n 2

# The second tier: Ray, gloo, kills, the scripts, more seeds, and XLA's usual optimisations.
test-slow: $(READY)
	$(BIN)/pytest -q -n 2 -m 'slow and not (optimised or sweep)'
	XLA_FLAGS= $(BIN)/pytest -q -n 2 -m 'optimised and not sweep'

# Further seeds and device counts of tests that the two tiers have.
test-sweep: $(READY)
	$(BIN)/pytest -q -n 2 -m sweep

test-all: test test-slow test-sweep

# A few minutes of the tests on the newest JAX, which needs Python 3.12+.
newest:
	rm -rf .venv-newest
	$(MAKE) install VENV=.venv-newest PYTHON=$(NEW_PYTHON)
	.venv-newest/bin/python -c 'import jax; assert jax.__version_info__ >= (0, 12), jax.__version__'
	.venv-newest/bin/pytest -q -n 2 $(addprefix tests/,$(QUICK_TESTS))
	.venv-newest/bin/pytest -q -m slow tests/cluster/test_processes.py

# The pages, in Chromium and Firefox, which must be installed with their drivers.
browser: $(READY)
	$(BIN)/pytest -q -m browser

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# The kernels' tests under AddressSanitizer and UndefinedBehaviorSanitizer, with GCC on Linux.
# Python and XLA keep memory until they exit, so leaks are not looked for.
sanitize: $(READY)
	CXX=g++ $(SIDE_BUILD) --config-settings cmake.define.PARTITION_SANITIZE=ON
	$(SIDE_KERNEL) ASAN_OPTIONS=detect_leaks=0 CXX=g++ \
		CXXFLAGS='-fsanitize=address,undefined -fno-sanitize-recover=all' \
		LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
		$(BIN)/pytest -q -n 2 --capture=sys -m '' tests/kernels -k 'not xla'

clang: $(READY)
	CXX=clang++ $(SIDE_BUILD)
	$(SIDE_KERNEL) $(BIN)/pytest -q -n 2 tests/kernels -k 'not (xla or cuda) or loaded_once'

# The kernel's sources, compiled for machines that are not there. Nothing is linked or run.
cross: $(READY)
	$(SIDE_INSTALL) ziglang
	set -e; headers=$$($(BIN)/python -c 'import jaxlib; print(jaxlib.__path__[0])')/include; \
	for target in aarch64-macos aarch64-linux-gnu; do for source in partition/kernels/*/*.cc; do \
		ZIG_GLOBAL_CACHE_DIR=build/$@/cache build/$@/ziglang/zig c++ -target $$target -std=c++17 \
		-O0 -g0 -isystem $$headers -DPRODUCT=generic -DLANES=4 -DREGISTERS=16 \
		-c $$source -o build/$@/$$target.o; done; done

# A build that fails says how to do without, and that works, as does having no compiler at all.
no-compiler: $(READY)
	CXXFLAGS=-Dnamespace=broken $(SIDE_BUILD) 2>&1 | grep cmake.define.PARTITION_KERNEL=OFF
	CXXFLAGS=-Dnamespace=broken $(SIDE_BUILD) --config-settings cmake.define.PARTITION_KERNEL=OFF
	CXX=no-such-compiler $(SIDE_BUILD)
	$(BIN)/python scripts/checks/install.py build/$@ xla

# A wheel, the sdist that it is made from, and the last commit by its git URL. Only the last gets
# a build environment of its own, as a user's would.
installs: $(READY)
	rm -rf build/$@
	$(BIN)/python -m build --no-isolation --outdir build/$@/dist
	set -e; for source in build/$@/dist/*.whl "--no-build-isolation build/$@/dist/*.tar.gz" \
		git+file://$(CURDIR); do \
		rm -rf build/$@/site; \
		$(PIP_BESIDE) --target build/$@/site $$source; \
		$(BIN)/python scripts/checks/install.py build/$@/site native; done

# Training steps compiled for accelerators that are not there. Each compiler is installed into a
# folder of its own, and runs without a network. Of CUDA, they need the assembler and NVRTC.
JAX = $$($(BIN)/python -c 'import jaxlib.version as v; print(v.__version__)')
SIDE_INSTALL = $(BIN)/pip install --quiet --upgrade --target build/$@
COMPILE = XLA_FLAGS= PYTHONPATH=build/$@ TPU_SKIP_MDS_QUERY=1 unshare --net --map-root-user \
	$(BIN)/pytest -q -m compiler tests/accelerators/test_compilers.py

compile-cuda: $(READY)
	$(SIDE_INSTALL) jax-cuda12-plugin==$(JAX) nvidia-cuda-nvcc-cu12 nvidia-cuda-nvrtc-cu12
	PARTITION_TEST_HARDWARE=h100 $(COMPILE) tests/accelerators/test_nvrtc.py -n 2

# libtpu allows one process at a time.
compile-tpu: $(READY)
	$(SIDE_INSTALL) "jax[tpu]==$(JAX)"
	PARTITION_TEST_HARDWARE=tpu-v5e $(COMPILE)

# On a machine with a card. It uses PYTHON's own packages, and so needs no network.
FASHION ?= $(wildcard /usr/share/datasets/fashion-mnist)
gpu:
	$(PYTHON) scripts/checks/accelerator.py --build build/$@ \
		$(if $(FASHION),--fashion $(FASHION)) $(CHECK)

benchmark: $(READY)
	$(BIN)/pip install --quiet torch==2.13.0 torch_geometric pymetis vowpalwabbit
	failed=0; for script in local.py step.py billion.py sparse.py conv.py cuts.py scale.py unet.py split.py \
		changing.py on_graphs.py graphcast.py depth.py downpour.py serving.py wide.py \
		stragglers.py shards.py data.py help.py growth.py 'costs.py compiled' 'costs.py timed'; do \
		$(BIN)/python scripts/benchmarks/$$script || failed=1; done; exit $$failed
