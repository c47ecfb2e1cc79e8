# The launcher `none`: an image that knows nothing of this project. The command is the container's own, and torchrun
# finds the other node by the pod's variables. The PVC `code` holds fit_line.py.
#   finetune run examples/runtimes/none.yaml --volume code=examples/runtimes --volume runs=/tmp
apiVersion: finetune.dev/v1
kind: FineTuneRuntime
metadata:
  name: stock-torch
spec:
  image: registry.example.com/ml/torch:1  # any with torch
  launcher: none
  podTemplate:
    spec:
      securityContext: {runAsUser: 1000, runAsGroup: 100, fsGroup: 100}
      containers:
        - name: trainer
          env:
            # torch asks for the user's name and writes caches, and user 1000 may have neither a name nor a home.
            - {name: USER, value: trainer}
            - {name: HOME, value: /tmp}
          securityContext: {readOnlyRootFilesystem: true}
---
apiVersion: finetune.dev/v1
kind: FineTuneJob
metadata:
  name: fit-line
spec:
  runtime: stock-torch
  nodes: 2
  script:
    command: [torchrun, fit_line.py]
    workingDir: /code
  volumes:
    - {name: code, claimName: code, mountPath: /code, readOnly: true}
    - {name: runs, claimName: runs, mountPath: /runs}
  output: /runs/$(FINETUNE_JOB)/$(FINETUNE_RUN)
