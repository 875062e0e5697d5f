# The two commands of the README, and what developers need beside them. CMake does the building.

.PHONY: configure build demo test test-newest-torch test-gpu sanitize lint format clean

# Processes that share a GPU take turns without MPS.
SIDE_BY_SIDE = $(if $(and $(wildcard /dev/nvidiactl),$(shell command -v nvidia-cuda-mps-control)),scripts/with-mps)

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
	ctest --test-dir build --output-on-failure --timeout 1800

test-newest-torch: build
	scripts/install-python --newest test-newest
	PYTHON=$(CURDIR)/.venv-newest/bin/python PYTHONPATH=$(CURDIR)/build/python/site \
	  PEERHEAP_FAKE_NCCL=$(CURDIR)/build/bin/libfake-nccl.so tests/torch-suite

test-gpu: build
	scripts/install-python test gpu
	PYTHON=$(CURDIR)/.venv/bin/python PYTHONPATH=$(CURDIR)/build/python/site tests/gpu-suite build/bin

sanitize:
	scripts/install-packages build
	for preset in tsan asan; do \
	  cmake --preset $$preset && cmake --build build-$$preset && \
	  ctest --test-dir build-$$preset --output-on-failure --timeout 900 || exit; \
	done

lint:
	scripts/install-packages build python lint
	scripts/install-python build lint test
	scripts/lint

format:
	scripts/install-packages lint python
	git ls-files -z '*.cpp' '*.hpp' '*.cu' | xargs -0 clang-format-22 -i
	scripts/install-python lint
	.venv/bin/ruff format .

clean:
	rm -rf build build-release build-lint build-tsan build-asan
