{{- $config := include "finetune.runtimes" . | fromYaml }}
{{- $_ := set $config "lease" (dict "namespace" .Release.Namespace "name" (include "finetune.name" .)) }}
{{- $namespace := dict "matchLabels" (dict "kubernetes.io/metadata.name" .Release.Namespace) }}
{{- $operator := dict "namespaceSelector" $namespace "podSelector" (dict "matchLabels" (include "finetune.selector" . | fromYaml)) }}
{{- $peers := prepend (.Values.jobNetworkPolicy.metricsFrom | default list) $operator }}
{{- $_ := set $config "jobNetworkPolicy" (dict "enabled" .Values.jobNetworkPolicy.enabled "progressFrom" $peers) }}
{{- $_ := merge $config (pick .Values "allow" "apiRequestsPerSecond" "namespaces" "progressIntervalSeconds") -}}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "finetune.metadata" . | nindent 2 }}
data:
  config.yaml: |
    {{- toYaml $config | nindent 4 }}
