# A Keras script that lies on a PVC. It needs no torchrun, so its runtime has the plain launcher.
#   finetune run examples/keras/job.yaml --volume code=examples/keras --volume runs=/tmp
apiVersion: finetune.dev/v1
kind: FineTuneRuntime
metadata:
  name: plain-cpu
spec:
  image: finetune-trainer-cpu:0.4.0
  launcher: plain
  podTemplate:
    spec:
      securityContext: {runAsUser: 1000, runAsGroup: 100, fsGroup: 100}
---
apiVersion: finetune.dev/v1
kind: FineTuneJob
metadata:
  name: keras
spec:
  runtime: plain-cpu
  script:
    command: [python, train.py]
    args: [--epochs, "10"]
    workingDir: /code
    packages: ["keras>=3,<4"]
  env:
    - {name: KERAS_BACKEND, value: torch}
  volumes:
    - {name: code, claimName: code, mountPath: /code, readOnly: true}
    - {name: runs, claimName: runs, mountPath: /runs}
  output: /runs/$(FINETUNE_JOB)/$(FINETUNE_RUN)
