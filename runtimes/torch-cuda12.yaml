apiVersion: finetune.dev/v1
kind: FineTuneRuntime
metadata:
  name: torch-cuda12
spec:
  image: finetune-trainer-cuda12:0.4.0
  launcher: torchrun
  accelerator: nvidia.com/gpu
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
          resources:
            limits:
              nvidia.com/gpu: 1
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
