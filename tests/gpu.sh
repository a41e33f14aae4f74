#!/usr/bin/env bash
# The op tests, the oracle tests and the sweep on the first GPU, as `make test-gpu` runs them.
#   tests/gpu.sh OP_TESTS
set -uo pipefail
op_tests=${1:?give the path of op_tests}
tests=$(dirname "$0")/python
export ONEFIT_TEST_DEVICE=cuda:0 OMP_NUM_THREADS=2
# One process leaves the card idle most of the time. Each may take 10 GiB of it.
card_mib=$(nvidia-smi --id=0 --query-gpu=memory.total --format=csv,noheader,nounits)
workers=$((card_mib / 10000 > 1 ? card_mib / 10000 : 1))
status=0

# Most of their time goes into the formulas on the host.
seq 0 3 | GTEST_TOTAL_SHARDS=4 xargs -P 4 -I @ env GTEST_SHARD_INDEX=@ "$op_tests" --gtest_brief=1 --gtest_filter='-Cpu/*:*/cpu_*' &
python3 -m pytest -q -n "$workers" --dist worksteal -m 'not downloads and not alone' \
  "$tests"/backends/test_{sweep,gpu}.py "$tests"/{model/test_{parity,lfm2,qwen3_5,real_sizes},nn/test_{dora,new_tokens},weights/test_{quantized,fp8}}.py \
  "$tests"/model/test_experts.py::{TestOnTheHost,test_mxfp4_trains_as_it_is_shipped_and_merges} \
  "$tests"/model/test_gemma4.py::test_{a_batch_whose_norms_also_compute_the_next,prefill_that_leaves_rows_out_of_the_sharing_layers_samples_the_same} \
  "$tests"/generate/test_sampling.py::test_one_sequence_at_a_time_scores_its_prompt_many_rows_at_once \
  "$tests"/nn/test_biases.py::test_{gradients,bfloat16_errs_at_most_twice_as_much_as_peft} \
  "$tests"/train/test_label_smoothing.py::test_losses_and_gradients \
  "$tests"/images/test_image_sweep.py \
  "$tests"/generate/test_speculative.py::test_{a_seed_gives_the_same_tokens,in_16_bits_drafts_add_no_error,the_mtp_head_keeps_the_tokens} \
  "$tests"/train/test_staleness.py::test_with_no_learning_each_step_has_its_on_policy_rollouts \
  "$tests"/generate/test_{page_groups,fp8_cache}.py "$tests"/train/test_{dpo,grpo,objectives,resume,master_weights,fp16,reward,distillation}.py \
  "$tests"/trainers/test_predictions.py || status=1
wait $! || status=1
exit $status
