{{- define "finetune.jobRules" }}
# It deletes a job only for its ttlSecondsAfterFinished.
- apiGroups: [finetune.dev]
  resources: [finetunejobs]
  verbs: [get, list, watch, delete]
# An owner reference with blockOwnerDeletion needs the right to the owner's finalizers.
- apiGroups: [finetune.dev]
  resources: [finetunejobs/status, finetunejobs/finalizers]
  verbs: [update]
- apiGroups: [""]
  resources: [pods, services]
  verbs: [list, watch, create, patch, delete]
- apiGroups: [networking.k8s.io]
  resources: [networkpolicies]
  verbs: [create, patch, delete]
# Only a pod's Events say why a volume is not mounted, and only a PVC says whether nodes can share it.
- apiGroups: [""]
  resources: [events]
  verbs: [create, list]
- apiGroups: [""]
  resources: [persistentvolumeclaims]
  verbs: [get]
{{- if .Values.readKueueWorkloads }}
- apiGroups: [kueue.x-k8s.io]
  resources: [workloads]
  verbs: [get]
{{- end }}
{{- range $scheduler, $group := dict "coscheduling" "scheduling.x-k8s.io" "volcano" "scheduling.volcano.sh" }}
{{- if get $.Values.gangScheduling $scheduler }}
- apiGroups: [{{ $group }}]
  resources: [podgroups]
  verbs: [list, create, delete]
{{- end }}
{{- end }}
{{- end }}

{{- /* Takes the root context, and the kind and the name of a role. */}}
{{- define "finetune.boundToOperator" -}}
{{- $root := index . 0 -}}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ index . 1 }}
  name: {{ index . 2 }}
subjects:
  - kind: ServiceAccount
    name: {{ include "finetune.name" $root }}
    namespace: {{ $root.Release.Namespace | quote }}
{{- end }}

{{- $name := include "finetune.name" . }}
{{- $runtimes := include "finetune.runtimes" . | fromYaml }}
{{- $written := keys ($runtimes.runtimeSpecs | default dict) }}
{{- range $runtimes.runtimes }}
  {{- $written = append $written .metadata.name }}
{{- end -}}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "finetune.metadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels: {{- include "finetune.labels" . | nindent 4 }}
rules:
  - apiGroups: [finetune.dev]
    resources: [finetuneruntimes]
    verbs: [list, watch]
  {{- with $written }}
  # A server-side apply has a name, so `create` can be limited by it too.
  - apiGroups: [finetune.dev]
    resources: [finetuneruntimes]
    resourceNames: {{ uniq . | sortAlpha | toJson }}
    verbs: [create, patch]
  {{- end }}
  {{- with $runtimes.disabledRuntimes }}
  - apiGroups: [finetune.dev]
    resources: [finetuneruntimes]
    resourceNames: {{ toJson . }}
    verbs: [delete]
  {{- end }}
  {{- if not .Values.namespaces }}
  {{- include "finetune.jobRules" . | trim | nindent 2 }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels: {{- include "finetune.labels" . | nindent 4 }}
{{ include "finetune.boundToOperator" (list . "ClusterRole" $name) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "finetune.metadata" . | nindent 2 }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ $name }}]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "finetune.metadata" . | nindent 2 }}
{{ include "finetune.boundToOperator" (list . "Role" $name) }}
{{- range .Values.namespaces }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}-jobs
  namespace: {{ quote . }}
  labels: {{- include "finetune.labels" $ | nindent 4 }}
rules: {{- include "finetune.jobRules" $ | trim | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}-jobs
  namespace: {{ quote . }}
  labels: {{- include "finetune.labels" $ | nindent 4 }}
{{ include "finetune.boundToOperator" (list $ "Role" (print $name "-jobs")) }}
{{- end }}
