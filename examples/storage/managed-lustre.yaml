# An existing Managed Lustre instance on GKE. Put in its project, zone, name, address and file system.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: lustre
spec:
  storageClassName: static-lustre # needs no StorageClass, and keeps other pending claims from taking the volume
  accessModes: [ReadWriteMany]
  capacity: {storage: 18000Gi}
  csi:
    driver: lustre.csi.storage.gke.io
    volumeHandle: my-project/us-central1-a/my-instance
    volumeAttributes: {ip: 192.0.2.10, filesystem: training}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: lustre
spec:
  storageClassName: static-lustre
  volumeName: lustre
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 18000Gi}
---
apiVersion: finetune.dev/v1
kind: FineTuneJob
metadata:
  name: on-lustre
spec:
  nodes: 2
  resources:
    limits: {cpu: 4, memory: 8Gi}
  recipe:
    task: question-answering
    model: distilbert/distilbert-base-uncased
    data:
      train: /lustre/squad/train.jsonl
      cacheDir: /lustre/cache
  volumes:
    - {name: lustre, claimName: lustre, mountPath: /lustre}
  output: /lustre/runs/$(FINETUNE_JOB)/$(FINETUNE_RUN)
