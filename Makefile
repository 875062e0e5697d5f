# The two commands of the README, and what developers need beside them. CMake does the building.

.PHONY: configure build demo test test-newest-torch test-gpu build-sanitized sanitize lint format clean

# Processes that share a GPU take turns without MPS.
SIDE_BY_SIDE = $(if $(and $(wildcard /dev/nvidiactl),$(shell command -v nvidia-cuda-mps-control)),scripts/with-mps)

# Many tests mostly wait, for a deadline or a download. Those that cannot share the machine are marked.
CTEST = ctest --output-on-failure --parallel 3

configure:
	scripts/install-packages build python
	scripts/install-python build
	cmake --preset develop -DPEERHEAP_PYTHON=ON

build: configure
	cmake --build build

demo:
	scripts/install-packages build
	cmake --preset develop
	cmake --build build --target peerheap-tool example-heat
	build/bin/peerheap info
	build/bin/peerheap bench all-reduce
	$(SIDE_BY_SIDE) build/bin/peerheap launch -n 4 -- build/bin/example-heat

test: build
	scripts/install-python test $(if $(wildcard /dev/nvidiactl),gpu)
	$(CTEST) --test-dir build --timeout 1800

test-newest-torch: build
	scripts/install-python --newest test-newest
	PYTHON=$(CURDIR)/.venv-newest/bin/python PYTHONPATH=$(CURDIR)/build/python/site \
	  PEERHEAP_FAKE_NCCL=$(CURDIR)/build/bin/libfake-nccl.so tests/torch-suite

test-gpu: build
	scripts/install-python test gpu
	PYTHON=$(CURDIR)/.venv/bin/python PYTHONPATH=$(CURDIR)/build/python/site tests/gpu-suite build/bin

build-sanitized:
	scripts/install-packages build
	cmake --preset tsan && cmake --build build-tsan
	cmake --preset asan && cmake --build build-asan

sanitize: build-sanitized
	$(CTEST) --test-dir build-tsan --timeout 900
	$(CTEST) --test-dir build-asan --timeout 900

lint:
	scripts/install-packages build python lint
	scripts/install-python build lint test
	scripts/lint

format:
	scripts/install-packages lint python
	git ls-files -z '*.cpp' '*.hpp' '*.cu' '*.c' '*.h' | xargs -0 clang-format-22 -i
	scripts/install-python lint
	.venv/bin/ruff format .

clean:
	rm -rf build build-release build-lint build-tsan build-asan
