# DistilBERT learns the sentiment of film reviews on four nodes. The better of the two epochs is kept.
apiVersion: finetune.dev/v1
kind: FineTuneJob
metadata:
  name: imdb
spec:
  nodes: 4
  resources:
    limits: {cpu: 4, memory: 6Gi}
  recipe:
    task: text-classification
    model: distilbert/distilbert-base-uncased
    data:
      train: /data/imdb/train.jsonl.xz
      evalFraction: 0.2
      labelNames: [negative, positive]
    training:
      epochs: 2
      globalBatchSize: 64
      learningRate: 2e-5
      bestMetric: accuracy
  volumes:
    - {name: data, claimName: data, mountPath: /data, readOnly: true}
    - {name: runs, claimName: runs, mountPath: /runs}
  output: /runs/$(FINETUNE_JOB)/$(FINETUNE_RUN)
