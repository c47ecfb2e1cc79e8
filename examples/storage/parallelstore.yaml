# Parallelstore on GKE. The driver creates the instance in the zone of the first pod, so the PVC is Pending until then.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: parallelstore
provisioner: parallelstore.csi.storage.gke.io
volumeBindingMode: WaitForFirstConsumer
reclaimPolicy: Retain
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: parallelstore
spec:
  storageClassName: parallelstore
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 12Ti}
---
apiVersion: finetune.dev/v1
kind: FineTuneJob
metadata:
  name: on-parallelstore
spec:
  nodes: 2
  resources:
    limits: {cpu: 4, memory: 8Gi}
  recipe:
    task: text-classification
    model: distilbert/distilbert-base-uncased
    data:
      train: hf://stanfordnlp/imdb:train
      cacheDir: /store/cache
  volumes:
    - name: store
      claimName: parallelstore
      mountPath: /store
      parallelstore: {cpuLimit: "0", memoryLimit: "0"}
  output: /store/runs/$(FINETUNE_JOB)/$(FINETUNE_RUN)
