#!/usr/bin/env bash
# Resolves every extra in an empty environment, and writes the result to constraints.txt.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=$(mktemp -d)
trap 'rm -rf "$venv"' EXIT
"${1:-python3}" -m venv "$venv"
# torch moves by hand: edit its line in constraints.txt first.
"$venv/bin/pip" install --quiet "$(grep '^torch==' constraints.txt)" '.[operator,trainer,onnx,deepspeed,mpi,mlx,s3,gcs,azure,mlflow,dev]'
{
  echo "# The versions in the images and in CI. Written by \`make pins\`."
  # Without its local suffix, the torch pin admits both the CPU and the CUDA build.
  "$venv/bin/pip" freeze --exclude finetune-operator | sed 's/+.*//'
} >constraints.txt
