# DistilBERT on a sample of SQuAD 1.1. Remove the two max...Examples lines to use all of it.
apiVersion: finetune.dev/v1
kind: FineTuneJob
metadata:
  name: squad
spec:
  nodes: 2
  resources:
    limits: {cpu: 1, memory: 6Gi}
  recipe:
    task: question-answering
    model: distilbert/distilbert-base-uncased
    data:
      train: /data/squad/train-v1.1.json.xz
      evalFraction: 0.2
      maxTrainExamples: 80
      maxEvalExamples: 20
    training:
      epochs: 1
      learningRate: 2e-5
      weightDecay: 0.01
      maxLength: 384
  volumes:
    - {name: data, claimName: data, mountPath: /data, readOnly: true}
    - {name: runs, claimName: runs, mountPath: /runs}
  output: /runs/$(FINETUNE_JOB)/$(FINETUNE_RUN)
