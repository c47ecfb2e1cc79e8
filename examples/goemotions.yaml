# DistilBERT finds all of 28 emotions that a comment shows.
apiVersion: finetune.dev/v1
kind: FineTuneJob
metadata:
  name: goemotions
spec:
  resources:
    limits: {cpu: 4, memory: 8Gi}
  recipe:
    task: multi-label-classification
    model: distilbert/distilbert-base-uncased
    data:
      train: /data/goemotions/train.tsv.xz
      eval: /data/goemotions/dev.tsv.xz
      columns: {text: 0, label: 1, id: 2} # the files have no header
      labelSeparator: "," # as in 4,27
    training:
      maxLength: 128
      bestMetric: macro_f1
  volumes:
    - {name: data, claimName: data, mountPath: /data}
    - {name: runs, claimName: runs, mountPath: /runs}
  output: /runs/$(FINETUNE_JOB)/$(FINETUNE_RUN)
