# Written by `make generate`. Do not edit.
apiVersion: finetune.dev/v1
kind: FineTuneRuntime
metadata:
  name: deepspeed
spec:
  image: finetune-trainer-deepspeed:0.4.0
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
          env:
            # Left to choose, DeepSpeed trains on the CPU when it cannot use the GPUs.
            - {name: DS_ACCELERATOR, value: cuda}
          securityContext:
            readOnlyRootFilesystem: true
          resources:
            limits:
              nvidia.com/gpu: 1
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
---
apiVersion: finetune.dev/v1
kind: FineTuneRuntime
metadata:
  name: mlx
spec:
  image: finetune-trainer-mlx:0.4.0
  launcher: mlx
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
          env:
            # On a CPU, mx.compile needs a C++ compiler, which the image lacks.
            - {name: MLX_DISABLE_COMPILE, value: "1"}
          securityContext:
            readOnlyRootFilesystem: true
---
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
---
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
---
apiVersion: finetune.dev/v1
kind: FineTuneRuntime
metadata:
  name: torch-cuda
spec:
  image: finetune-trainer-cuda:0.4.0
  launcher: torchrun
  accelerator: nvidia.com/gpu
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
          resources:
            limits:
              nvidia.com/gpu: 1
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
---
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
