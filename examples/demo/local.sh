#!/usr/bin/env bash
# Runs the demo job on this machine, with the given folder as its volume.
set -euo pipefail
demo=$(dirname "$0")
volume=${1:?the folder to work in}
mkdir -p "$volume"
python "$demo/make_data.py" >"$volume/tickets.jsonl"
finetune run "$demo/job.yaml" --volume "data=$volume"

ticket="The courier left my shoes at the wrong house."
printf '\nA ticket that the model has not seen: %s\nIt goes to: ' "$ticket"
finetune predict "$volume/runs/demo/model" --text "$ticket"
