# `suspend` is left out, so that a sync does not undo the Suspend action.
apiVersion: finetune.dev/v1
kind: FineTuneJob
metadata:
  name: imdb
spec:
  runId: "1" # change it to train again, such as on new data
  resources:
    limits: {cpu: 2, memory: 8Gi}
  recipe:
    task: text-classification
    model: distilbert/distilbert-base-uncased
    data:
      train: hf://stanfordnlp/imdb:train
      eval: hf://stanfordnlp/imdb:test
    training: {epochs: 1, learningRate: 2e-5}
  volumes:
    - {name: runs, claimName: runs, mountPath: /runs}
  output: /runs/$(FINETUNE_JOB)/$(FINETUNE_RUN)
