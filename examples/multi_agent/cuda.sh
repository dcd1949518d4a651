#!/usr/bin/env bash
# Trains solvers, rewriters and a selector on 8 GPUs. Run it again to resume.
#
#   MODEL_PATH=/models/Qwen3-4B TRAIN_DATA=/data/dapo-math-17k.parquet ./cuda.sh [key=value ...]
set -euo pipefail
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
# shellcheck source-path=SCRIPTDIR
source "$here/../submit.sh"

submit "$here/cuda.toml" "${OUT:-$here/runs/cuda}" \
  "model=${MODEL_PATH:?set it to the folder of Qwen3-4B}" \
  "data.train=${TRAIN_DATA:?set it to the file of dapo-math-17k}" \
  "$@"
