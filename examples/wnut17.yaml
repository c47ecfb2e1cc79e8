# BERT finds people, places and products in social media posts. The data is in CoNLL files.
apiVersion: finetune.dev/v1
kind: FineTuneJob
metadata:
  name: wnut17
spec:
  resources:
    limits: {cpu: 4, memory: 8Gi}
  recipe:
    task: token-classification
    model: google-bert/bert-base-cased
    data:
      train: /data/wnut17/train.conll.xz
      eval: /data/wnut17/dev.conll.xz
    training:
      epochs: 4
      maxLength: 128
      bestMetric: f1
  volumes:
    - {name: data, claimName: data, mountPath: /data}
    - {name: runs, claimName: runs, mountPath: /runs}
  output: /runs/$(FINETUNE_JOB)/$(FINETUNE_RUN)
