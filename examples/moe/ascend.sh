#!/usr/bin/env bash
# Trains a mixture of experts on 16 Ascend NPUs of 64 GB. Run it again to resume.
#
#   MODEL_PATH=/models/Qwen3-30B-A3B TRAIN_DATA=/data/dapo-math-17k.parquet ./ascend.sh [key=value ...]
set -euo pipefail
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
# shellcheck source-path=SCRIPTDIR
source "$here/../submit.sh"

submit "$here/ascend.toml" "${OUT:-$here/runs/ascend}" \
  "model=${MODEL_PATH:?set it to the folder of Qwen3-30B-A3B}" \
  "data.train=${TRAIN_DATA:?set it to the file of dapo-math-17k}" \
  "$@"
