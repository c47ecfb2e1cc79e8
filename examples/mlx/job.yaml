# Trains a bag-of-words classifier on two nodes. Each line of the data has a text and a label.
#   pip install '.[mlx]'
#   mkdir data && python examples/demo/make_data.py > data/train.jsonl
#   finetune run examples/mlx/job.yaml --volume data=./data --code examples/mlx -- python train.py /data/train.jsonl
# On a cluster, `finetune submit` takes the same arguments.
apiVersion: finetune.dev/v1
kind: FineTuneJob
metadata:
  name: mlx
spec:
  runtime: mlx
  nodes: 2
  script:
    command: [python, train.py, /data/train.jsonl]
  volumes:
    - {name: data, claimName: data, mountPath: /data}
  output: /data/runs/$(FINETUNE_JOB)/$(FINETUNE_RUN)
