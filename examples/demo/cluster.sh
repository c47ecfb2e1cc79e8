#!/usr/bin/env bash
# Runs the demo job on the throwaway cluster. Its pods cannot reach the hub, so the model comes as a folder.
set -euo pipefail
: "${FINETUNE_TEST_CLUSTER:?run this with make demo}"
demo=$(dirname "$0")
model=${1:?the folder with the model}
step() { printf '\n== %s\n' "$*"; }

step "Installing the chart"
helm install finetune-operator helm/finetune-operator --namespace finetune-system --create-namespace --wait \
  --set progressIntervalSeconds=2 >/dev/null
kubectl get finetuneruntimes

step "Uploading the tickets and the model, and training"
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
mkdir "$folder/data"
python "$demo/make_data.py" >"$folder/data/tickets.jsonl"
cp -r "$model" "$folder/data/model"
finetune submit "$demo/job.yaml" --set recipe.model=/data/model --volume "data=$folder/data" --create-claims 1Gi --wait
kubectl get pods --selector finetune.dev/job=demo --output wide

step "Downloading the model"
finetune download demo "$folder/trained"
ticket="The courier left my shoes at the wrong house."
printf '\nA ticket that the model has not seen: %s\nIt goes to: ' "$ticket"
finetune predict "$folder/trained" --text "$ticket"
