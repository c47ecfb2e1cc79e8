# Fine-tunes BERT with ZeRO stage 3. The PVC `code` holds this folder. Each line of the data has a text and a label.
#   pip install '.[trainer,deepspeed]'
#   finetune run examples/deepspeed/job.yaml --volume code=examples/deepspeed --volume data=./data
apiVersion: finetune.dev/v1
kind: FineTuneJob
metadata:
  name: deepspeed
spec:
  runtime: deepspeed
  nodes: 2
  script:
    command: [python, train.py]
    args: [--model=google-bert/bert-base-cased, --data=/data/train.jsonl, --steps=1000]
    workingDir: /code
  # To try it on a machine with no GPU:
  # env: [{name: DS_ACCELERATOR, value: cpu}]
  volumes:
    - {name: code, claimName: code, mountPath: /code, readOnly: true}
    - {name: data, claimName: data, mountPath: /data}
  # Not a bucket, which would get only the shards of node 0.
  output: /data/runs/deepspeed
