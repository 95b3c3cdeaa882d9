#!/usr/bin/env bash
# Tunes, proves and times the Triton kernels on a GPU. With no argument it runs every stage, even after one fails.
# `rehearse` runs the timing stages on tiny inputs in Triton's interpreter, and changes no file.
set -uo pipefail
cd "$(dirname "$0")/.."
export HF_HUB_OFFLINE=${HF_HUB_OFFLINE:-1}  # set it to 0 to add the cases that download a model

sanitize() {
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool "$1" --error-exitcode 1 \
    python -m pytest tests/op/test_{rules,layouts,accuracy,sample,weighted}.py -k 'triton and not random'
}

failed=()
for stage in ${@:-sweep tests sanitize op models serving}; do
  case $stage in
    sweep) python -m bench.sweep ;;
    tests) python -m pytest ;;
    sanitize) sanitize memcheck && sanitize initcheck ;;
    op) python -m bench.op ;;
    models) python -m bench.large_models ;;
    serving) python -m bench.serving ;;  # needs the extra `vllm`
    rehearse)
      BENCH_REHEARSAL=$(mktemp -d) TRITON_INTERPRET=1 VALID_BACKEND=triton CUDA_VISIBLE_DEVICES= \
        bash bench/gpu.sh sweep op models ;;
    *) false ;;
  esac || failed+=("$stage")
done
[ ${#failed[@]} = 0 ] || { echo "Failed or unknown: ${failed[*]}" >&2; exit 1; }
