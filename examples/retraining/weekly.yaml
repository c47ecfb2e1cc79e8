# Starts a new run of the job `tickets` every Monday. Its output should end with /$(FINETUNE_RUN).
apiVersion: v1
kind: ServiceAccount
metadata:
  name: rerun-tickets
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: rerun-tickets
rules:
  - apiGroups: [finetune.dev]
    resources: [finetunejobs]
    resourceNames: [tickets]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: rerun-tickets
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: rerun-tickets}
subjects:
  - {kind: ServiceAccount, name: rerun-tickets}
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: rerun-tickets
spec:
  schedule: "0 3 * * 1"
  timeZone: Etc/UTC
  jobTemplate:
    spec:
      backoffLimit: 2
      template:
        spec:
          serviceAccountName: rerun-tickets
          restartPolicy: Never
          securityContext:
            runAsNonRoot: true
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: rerun
              image: finetune-operator:0.4.0 # with your registry before it
              command: [finetune, rerun, tickets]
              resources:
                requests: {cpu: 100m, memory: 128Mi}
                limits: {cpu: 1, memory: 256Mi}
              securityContext:
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
