# An NFS export. Put in its server and path, and the group that may write there.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: nfs
spec:
  storageClassName: static-nfs # needs no StorageClass, and keeps other pending claims from taking the volume
  accessModes: [ReadWriteMany]
  capacity: {storage: 1Ti}
  mountOptions: [nfsvers=4.1, hard] # a soft mount can lose writes while the server is unreachable
  nfs: {server: nfs.example.com, path: /exports/training}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: nfs
spec:
  storageClassName: static-nfs
  volumeName: nfs
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Ti}
---
apiVersion: finetune.dev/v1
kind: FineTuneJob
metadata:
  name: on-nfs
spec:
  nodes: 2
  resources:
    limits: {cpu: 4, memory: 8Gi}
  recipe:
    task: text-classification
    model: distilbert/distilbert-base-uncased
    data: {train: /nfs/reviews/train.jsonl, evalFraction: 0.2}
  volumes:
    - {name: nfs, claimName: nfs, mountPath: /nfs}
  podTemplate:
    spec:
      securityContext: {supplementalGroups: [2000]} # fsGroup does not apply to NFS
  output: /nfs/runs/$(FINETUNE_JOB)/$(FINETUNE_RUN)
