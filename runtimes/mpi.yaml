apiVersion: finetune.dev/v1
kind: FineTuneRuntime
metadata:
  name: mpi
spec:
  image: finetune-trainer-mpi:0.4.0
  launcher: mpi
  default: false
  podTemplate:
    spec:
      securityContext:
        runAsUser: 1000
        runAsGroup: 100
        fsGroup: 100
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: trainer
          securityContext:
            readOnlyRootFilesystem: true
