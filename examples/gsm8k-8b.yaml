# All weights of a model with 8 billion parameters. With their optimizer they fit no single GPU, so the job shards them.
apiVersion: finetune.dev/v1
kind: FineTuneJob
metadata:
  name: gsm8k-8b
spec:
  nodes: 2
  resources:
    limits: {nvidia.com/gpu: 4, cpu: 32, memory: 256Gi, ephemeral-storage: 64Gi}
  terminationGracePeriodSeconds: 600 # a checkpoint has 100 GB
  recipe:
    task: text-generation
    model: Qwen/Qwen3-8B
    data:
      train: /data/gsm8k/train.jsonl.xz
      eval: /data/gsm8k/test.jsonl.xz
      columns: {prompt: question, completion: answer}
    training:
      epochs: 2
      globalBatchSize: 128
      learningRate: 1e-5
      warmupRatio: 0.05
      keepCheckpoints: 1
  volumes:
    - {name: data, claimName: data, mountPath: /data}
    - {name: runs, claimName: runs, mountPath: /runs} # ReadWriteMany, as each rank writes its shard
  output: /runs/$(FINETUNE_JOB)/$(FINETUNE_RUN)
