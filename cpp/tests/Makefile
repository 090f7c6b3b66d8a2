# The core's own tests, without TensorFlow or Python. Run from the repository's root:
#   make -f cpp/tests/Makefile VARIANT=asan|tsan|aarch64
VARIANT ?= asan
OUT := build/core-$(VARIANT)
FLAGS := -std=c++17 -Icpp -pthread -Wall -Wextra -Werror -MMD \
	-ffp-contract=off -fno-math-errno -fno-trapping-math -DDOCTEST_CONFIG_SUPER_FAST_ASSERTS

ifeq ($(VARIANT),asan)
  FLAGS += -O0 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all
else ifeq ($(VARIANT),tsan)
  FLAGS += -O1 -g1 -fsanitize=thread
  # GCC's ThreadSanitizer cannot place its shadow memory under the widest address randomization,
  # and cannot follow threads that a forked child starts.
  RUN := setarch $(shell uname -m) --addr-no-randomize
  ARGUMENTS := --test-case-exclude='*fork*'
else ifeq ($(VARIANT),aarch64)
  CXX := aarch64-linux-gnu-g++
  FLAGS += -O2 -Wno-psabi
  RUN := qemu-aarch64 -L /usr/aarch64-linux-gnu
  # Nor can the emulator follow those threads.
  ARGUMENTS := --test-case-exclude='*fork*'
else
  $(error VARIANT must be asan, tsan or aarch64, got $(VARIANT))
endif

OBJECTS := $(patsubst %.cc,$(OUT)/%.o,$(wildcard cpp/core/*/*.cc cpp/exchange/*.cc cpp/tests/*.cc))

.PHONY: run
run: $(OUT)/tests
	$(RUN) $< $(ARGUMENTS)

$(OUT)/tests: $(OBJECTS)
	@$(CXX) $(FLAGS) $^ -o $@

$(OUT)/%.o: %.cc cpp/tests/Makefile
	@mkdir -p $(@D)
	@$(CXX) $(FLAGS) $(if $(findstring cpp/tests,$<),-O0) -c $< -o $@

-include $(OBJECTS:.o=.d)
