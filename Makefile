# The user's verbs. CMake does the building; docs/building.md has the details.

# The user's words reach the scripts through the environment, expanded by neither make nor a shell.
$(foreach name,ARGS BUDGET CIFAR10_DIR MNIST_DIR ONLY PREFIX PYTHON REPORT,$(if $(value $(name)),$(eval override $(name) := $$(value $(name)))))
export ARGS BUDGET CIFAR10_DIR MNIST_DIR ONLY PREFIX PYTHON REPORT
MAKEOVERRIDES :=

.NOTPARALLEL:
.PHONY: all cpu minimal examples emulated run install package test test-all test-system test-kills test-kills-emulated \
  test-conda sanitize fuzz lint bench bench-images gpu-stage gpu-check clean help

all: ## build ./ddp_mnist, with CUDA where the toolkit is found
	@scripts/configure build/release
	@scripts/build build/release ddp_mnist

cpu: ## build ./ddp_mnist for the CPU alone
	@scripts/configure build/release -DDDP_CUDA=OFF
	@scripts/build build/release ddp_mnist

minimal: ## build ./ddp_minimal from cuda/minimal.cu, the whole job in one file
	@scripts/configure build/release
	@scripts/build build/release ddp_minimal

examples: ## build ./ddp_NAME from each examples/NAME.cpp, on the engine alone
	@scripts/configure build/release
	@scripts/build build/release examples

emulated: ## build ./ddp_mnist_emulated and ./ddp_minimal_emulated, which run cuda/ on the host
	@scripts/configure --install build/release -DDDP_TESTS=ON
	@scripts/build build/release ddp_mnist_emulated
	@scripts/build build/release ddp_minimal_emulated

run: ## install what is missing, build, get the data, train with ARGS on two ranks or each GPU
	@scripts/configure --install build/release
	@scripts/build build/release ddp_mnist
	@scripts/run build/release

install: ## install what is missing, build, and put bin/ddp_mnist under PREFIX, or /usr/local
	@scripts/configure --install build/release
	@scripts/build build/release ddp_mnist
	@scripts/build build/release ddp_mnist_installed
	@scripts/bundle build/release "$${PREFIX:-/usr/local}" own

package: ## the same into a .tar.gz with its libraries, which runs wherever it is unpacked
	@scripts/configure --install build/release
	@scripts/build build/release ddp_mnist
	@scripts/build build/release ddp_mnist_installed
	@scripts/package build/release

test: ## install what is missing, build, run the quick tests
	@scripts/configure --install build/release -DDDP_TESTS=ON
	@scripts/build build/release all
	@scripts/test build/release quick

test-all: ## the same with all tests, which need root, SLURM and PyTorch
	@scripts/configure --install build/release -DDDP_TESTS=ON
	@scripts/build build/release all
	@scripts/test build/release

test-system: ## only the tests that test-all adds
	@scripts/configure --install build/release -DDDP_TESTS=ON
	@scripts/test build/release system

test-kills: ## kill runs at 200 random moments, and compare what their resumes learn
	@scripts/configure --install build/release -DDDP_TESTS=ON
	@scripts/build build/release program_tests
	@KILLS=200 build/release/tests/program_tests --gtest_filter='Resume.Kills*'

test-kills-emulated: ## the same on emulated GPUs, with saves in flight
	@scripts/configure --install build/release -DDDP_TESTS=ON
	@scripts/build build/release emulated_tests
	@KILLS=200 build/release/tests/emulated_tests --gtest_filter='Saving.Kills*'

test-conda: ## build, test and install a clone from conda-forge alone, as a user without root
	@tests/install/by_conda

fuzz: ## run libFuzzer on each parser, for FUZZ_SECONDS or 60
	@scripts/fuzz

sanitize: ## run the unit tests under AddressSanitizer and UndefinedBehaviorSanitizer
	@scripts/configure --install build/sanitize -DDDP_TESTS=ON -DDDP_SANITIZE=ON -DDDP_CUDA=OFF
	@scripts/build build/sanitize unit_tests
	@GRAPHS=25 scripts/test build/sanitize unit

lint: ## build with warnings as errors, and check all C++, shell and Python
	@WERROR=1 scripts/configure --install build/release -DDDP_TESTS=ON
	@scripts/build build/release all
	@scripts/lint

bench: ## install PyTorch and JAX, and time ./ddp_mnist beside them; ARGS goes to bench/run.py
	@scripts/configure --install build/release
	@scripts/build build/release ddp_mnist
	@scripts/bench build/release

bench-images: ## the same for cnn, resnet18, resnet50, deit_tiny and the loader of JPEGs
	@scripts/configure --install build/release
	@scripts/build build/release ddp_mnist
	@scripts/bench build/release --workloads cnn resnet18 resnet50 deit_tiny loader

gpu-stage: ## pack the libraries and MNIST that gpu-check needs on a host with no network
	@scripts/configure --install build/release
	@scripts/build build/release ddp_mnist
	@scripts/gpu-stage

gpu-check: ## test and time the CUDA backend on this host's GPUs; takes ONLY, BUDGET and REPORT
	@scripts/gpu-check

clean: ## remove what was built; data, runs and .deps stay
	rm -rf build ddp_mnist ddp_mnist_emulated ddp_minimal ddp_minimal_emulated \
	  $(patsubst examples/%.cpp,ddp_%,$(wildcard examples/*.cpp))

help: ## list these verbs
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-13s %s\n", $$1, $$2 }' Makefile
