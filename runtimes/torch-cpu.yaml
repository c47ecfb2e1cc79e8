apiVersion: finetune.dev/v1
kind: FineTuneRuntime
metadata:
  name: torch-cpu
spec:
  image: finetune-trainer-cpu:0.4.0
  launcher: torchrun
  default: true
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
