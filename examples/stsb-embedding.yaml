# MiniLM gives each sentence a vector, so that sentences which are alike have a high cosine.
apiVersion: finetune.dev/v1
kind: FineTuneJob
metadata:
  name: stsb-embedding
spec:
  resources:
    limits: {cpu: 4, memory: 8Gi}
  recipe:
    task: embedding
    model: sentence-transformers/all-MiniLM-L6-v2
    data:
      train: /data/stsb/train.csv.xz
      eval: /data/stsb/dev.csv.xz
      columns: {text: 0, textPair: 1, label: 2} # the files have no header
    training:
      epochs: 1
      learningRate: 2e-5
      globalBatchSize: 32
  volumes:
    - {name: data, claimName: data, mountPath: /data}
    - {name: runs, claimName: runs, mountPath: /runs}
  output: /runs/$(FINETUNE_JOB)/$(FINETUNE_RUN)
