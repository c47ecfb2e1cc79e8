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
