#!/usr/bin/env bash
# Trains tool calling with GDPO on Ascend NPUs, with Megatron and vLLM. Run it again to resume.
#
#   MODEL_PATH=/models/Qwen2.5-1.5B-Instruct DATA_ROOT=/data ./ascend.sh [key=value ...]
set -euo pipefail
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
# shellcheck source-path=SCRIPTDIR
source "$here/../submit.sh"

data=${DATA_ROOT:?set it to the folder that holds rlla_4k/train.parquet and test.parquet}/rlla_4k
npus=${NPUS_PER_NODE:-4}
submit "$here/ascend.toml" "${OUT:-$here/runs/ascend}" \
  "model=${MODEL_PATH:?set it to the folder of Qwen2.5-1.5B-Instruct}" \
  "data.train=$data/train.parquet" "data.eval=$data/test.parquet" \
  "trainer.workers=$npus" "engine.servers=$npus" \
  "$@"
