# The two commands of the README, and what developers need beside them. CMake does the building.

.PHONY: build demo test test-gpu sanitize lint format clean

build:
	scripts/install-packages build
	cmake --preset develop
	cmake --build build $(if $(TARGETS),--target $(TARGETS))

demo:
	$(MAKE) build TARGETS=peerheap-tool
	build/bin/peerheap info
	build/bin/peerheap bench all-reduce

test: build
	ctest --test-dir build --output-on-failure --timeout 900

test-gpu: build
	tests/gpu-suite build/bin

sanitize:
	scripts/install-packages build
	for preset in tsan asan; do \
	  cmake --preset $$preset && cmake --build build-$$preset && \
	  ctest --test-dir build-$$preset --output-on-failure --timeout 900 || exit; \
	done

lint:
	scripts/install-packages build lint
	cmake --preset develop
	scripts/lint

format:
	scripts/install-packages lint
	git ls-files -z '*.cpp' '*.hpp' '*.cu' | xargs -0 clang-format-22 -i

clean:
	rm -rf build build-release build-tsan build-asan
