# A two-layer BERT learns the sentiment of film reviews, in minutes on a CPU.
apiVersion: finetune.dev/v1
kind: FineTuneJob
metadata:
  name: imdb-tiny
spec:
  nodes: 2
  resources:
    limits: {cpu: 1, memory: 2Gi}
  recipe:
    task: text-classification
    model: google/bert_uncased_L-2_H-128_A-2
    data:
      train: /data/imdb/train.jsonl.xz
      eval: /data/imdb/test.jsonl.xz
      maxTrainExamples: 12000
      maxEvalExamples: 2000
      labelNames: [negative, positive]
    training:
      epochs: 1
      learningRate: 3e-4
      maxLength: 256
  volumes:
    - {name: data, claimName: data, mountPath: /data, readOnly: true}
    - {name: runs, claimName: runs, mountPath: /runs}
  output: /runs/$(FINETUNE_JOB)/$(FINETUNE_RUN)
