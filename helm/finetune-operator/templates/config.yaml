{{- $config := include "finetune.runtimes" . | fromYaml }}
{{- $_ := set $config "lease" (dict "namespace" .Release.Namespace "name" (include "finetune.name" .)) }}
{{- $_ := merge $config (pick .Values "allow" "apiRequestsPerSecond" "namespaces" "progressIntervalSeconds") -}}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "finetune.metadata" . | nindent 2 }}
data:
  config.yaml: |
    {{- toYaml $config | nindent 4 }}
