# A PVC for data and output, and a pod through which `kubectl cp` and `kubectl exec` reach it.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: data
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 10Gi}
---
apiVersion: v1
kind: Pod
metadata:
  name: files
spec:
  terminationGracePeriodSeconds: 1
  securityContext:
    runAsNonRoot: true
    fsGroup: 100
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: files
      image: finetune-trainer-cpu:0.4.0
      command: [sleep, infinity]
      resources: # a namespace with a quota takes no pod without them
        requests: {cpu: 50m, memory: 64Mi}
        limits: {cpu: 1, memory: 1Gi}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: data, mountPath: /data}
  volumes:
    - name: data
      persistentVolumeClaim: {claimName: data}
