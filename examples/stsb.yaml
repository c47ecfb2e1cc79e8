# DistilBERT reads two sentences together, and says from 0 to 5 how alike they are.
apiVersion: finetune.dev/v1
kind: FineTuneJob
metadata:
  name: stsb
spec:
  resources:
    limits: {cpu: 4, memory: 8Gi}
  recipe:
    task: text-regression
    model: distilbert/distilbert-base-uncased
    data:
      train: /data/stsb/train.csv.xz
      eval: /data/stsb/dev.csv.xz
      columns: {text: 0, textPair: 1, label: 2} # the files have no header
    training:
      maxLength: 128
      bestMetric: spearman
  volumes:
    - {name: data, claimName: data, mountPath: /data}
    - {name: runs, claimName: runs, mountPath: /runs}
  output: /runs/$(FINETUNE_JOB)/$(FINETUNE_RUN)
