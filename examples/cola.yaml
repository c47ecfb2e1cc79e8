# BERT judges whether a sentence is grammatical. Data, cache and output are on one Parallelstore PVC.
apiVersion: finetune.dev/v1
kind: FineTuneJob
metadata:
  name: cola
spec:
  backoffLimit: 1
  resources:
    limits: {cpu: 4, memory: 8Gi}
  recipe:
    task: text-classification
    model: google-bert/bert-base-cased
    data:
      train: /data/cola/train.tsv.xz
      eval: /data/cola/dev.tsv.xz
      columns: {label: 1, text: 3} # the files have no header
      labelNames: [unacceptable, acceptable]
      cacheDir: /data/cache
    training:
      learningRate: 3e-5
      maxLength: 128
  volumes:
    - name: data
      claimName: parallelstore-pvc
      mountPath: /data
      parallelstore: {cpuLimit: "0", memoryLimit: "0"}
  podTemplate:
    spec:
      securityContext: {runAsUser: 1000, runAsGroup: 100, fsGroup: 100}
  output: /data/runs/$(FINETUNE_JOB)/$(FINETUNE_RUN)
