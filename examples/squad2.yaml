# RoBERTa on SQuAD 2.0, where a third of the training questions have no answer, as two processes on one node.
apiVersion: finetune.dev/v1
kind: FineTuneJob
metadata:
  name: squad2
spec:
  processesPerNode: 2
  resources:
    limits: {cpu: 8, memory: 16Gi}
  recipe:
    task: question-answering
    model: FacebookAI/roberta-base
    data:
      train: /data/squad/train-v2.0.json.xz
      eval: /data/squad/dev-v2.0.json.xz
    training:
      epochs: 2
      learningRate: 3e-5
      warmupRatio: 0.06
      docStride: 128
      evalEverySteps: 1000
      saveEverySteps: 1000
      bestMetric: f1
      keepCheckpoints: 3
  volumes:
    - {name: data, claimName: data, mountPath: /data, readOnly: true}
    - {name: runs, claimName: runs, mountPath: /runs}
  output: /runs/$(FINETUNE_JOB)/$(FINETUNE_RUN)
