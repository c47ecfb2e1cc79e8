# The job sees one folder of a shared library of data sets, cannot change it, and writes to a PVC of its own.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: library
spec:
  storageClassName: static-library # needs no StorageClass, and keeps other pending claims from taking the volume
  accessModes: [ReadOnlyMany]
  capacity: {storage: 1Ti}
  mountOptions: [ro]
  nfs: {server: nfs.example.com, path: /exports/library}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: library
spec:
  storageClassName: static-library
  volumeName: library
  accessModes: [ReadOnlyMany]
  resources:
    requests: {storage: 1Ti}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: results
spec:
  accessModes: [ReadWriteOnce] # enough for one node
  resources:
    requests: {storage: 10Gi}
---
apiVersion: finetune.dev/v1
kind: FineTuneJob
metadata:
  name: from-library
spec:
  resources:
    limits: {cpu: 1, memory: 2Gi}
  recipe:
    task: text-classification
    model: google/bert_uncased_L-2_H-128_A-2
    data:
      train: /reviews/train.jsonl
      evalFraction: 0.2
      cacheDir: /results/cache
  volumes:
    - {name: reviews, claimName: library, subPath: text/reviews, mountPath: /reviews, readOnly: true}
    - {name: results, claimName: results, mountPath: /results}
  output: /results/$(FINETUNE_JOB)/$(FINETUNE_RUN)
