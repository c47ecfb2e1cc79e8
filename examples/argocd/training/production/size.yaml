# A commit that changes these resizes the running job, which resumes from a checkpoint.
apiVersion: finetune.dev/v1
kind: FineTuneJob
metadata:
  name: imdb
spec:
  nodes: 2
  resources:
    limits: {cpu: 8, memory: 16Gi}
