# Trains a bag-of-words classifier on two nodes. Each line of the data has a text and a label.
#   pip install '.[mpi]'
#   mkdir data && python examples/demo/make_data.py > data/train.jsonl
#   finetune run examples/mpi/job.yaml --volume data=./data --code examples/mpi -- python train.py /data/train.jsonl
# On a cluster, `finetune submit` takes the same arguments.
apiVersion: finetune.dev/v1
kind: FineTuneJob
metadata:
  name: mpi
spec:
  runtime: mpi
  nodes: 2
  script:
    command: [python, train.py, /data/train.jsonl]
  volumes:
    - {name: data, claimName: data, mountPath: /data}
  output: /data/runs/$(FINETUNE_JOB)/$(FINETUNE_RUN)
