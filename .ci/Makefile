# The order of the stages of .ci/run. Make runs in the work directory, where a file records each stage that passed.
run := $(dir $(lastword $(MAKEFILE_LIST)))run

# Lint comes first, then the long stages, so that both cores are busy until the end.
checks := lint cuda_sm90 cpu_rest cpu_address cuda_sm80 cuda_sm75 notebooks readme oldest_jax cpu_instruction_sets counts \
  simulator machine_code gpu_hlo gpu_check cpu_thread cpu_arm no_compiler
setup := compilers install_git build_wheel install_newest install_oldest

.PHONY: all
all: $(checks)

$(checks) $(setup):
	@$(run) --execute $@
	@touch $@

install_git cpu_address cpu_thread cpu_arm: compilers
build_wheel cpu_rest cpu_address cpu_instruction_sets cpu_thread cpu_arm no_compiler readme simulator: install_git
install_newest install_oldest notebooks: build_wheel
cuda_sm90 counts machine_code gpu_hlo gpu_check: install_newest
# In a whole run, sm_80 reuses the programs that XLA compiled for sm_90.
cuda_sm80: install_newest $(if $(filter all,$(MAKECMDGOALS)),cuda_sm90)
cuda_sm75 oldest_jax: install_oldest
