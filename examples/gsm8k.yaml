# A small chat model learns to solve word problems step by step, with LoRA. It runs on a CPU.
apiVersion: finetune.dev/v1
kind: FineTuneJob
metadata:
  name: gsm8k
spec:
  resources:
    limits: {cpu: 4, memory: 8Gi}
  recipe:
    task: text-generation
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    lora: {}
    generation: {maxNewTokens: 256}
    data:
      train: /data/gsm8k/train.jsonl.xz
      eval: /data/gsm8k/test.jsonl.xz
      maxEvalExamples: 100 # generating takes a pass for each token
      columns: {prompt: question, completion: answer}
    training:
      epochs: 1
      globalBatchSize: 16
  volumes:
    - {name: data, claimName: data, mountPath: /data}
    - {name: runs, claimName: runs, mountPath: /runs}
  output: /runs/$(FINETUNE_JOB)/$(FINETUNE_RUN)
