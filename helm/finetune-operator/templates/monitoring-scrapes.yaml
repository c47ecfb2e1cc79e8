{{- $monitoring := .Values.monitoring }}
{{- $metadata := include "finetune.monitoringMetadata" . | fromYaml }}
{{- if $monitoring.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "finetune.selector" . | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ int $monitoring.intervalSeconds }}s
{{- end }}
{{- if $monitoring.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  namespaceSelector:
    {{- with .Values.namespaces }}
    matchNames: {{ toJson . }}
    {{- else }}
    any: true
    {{- end }}
  selector:
    matchExpressions:
      - {key: finetune.dev/node, operator: Exists}
  # The pod runs a user's image. It may not flood Prometheus, nor speak for another job or for the operator.
  bodySizeLimit: 64KB
  sampleLimit: 50
  labelLimit: 30
  labelNameLengthLimit: 100
  labelValueLengthLimit: 256
  podMetricsEndpoints:
    - port: progress
      interval: {{ int $monitoring.intervalSeconds }}s
      honorLabels: false
      honorTimestamps: false
      followRedirects: false
      relabelings:
        # Node 0 speaks for the job, so the series grow with the jobs and not with their nodes. In an elastic job,
        # other pods can become node 0.
        - action: keep
          sourceLabels: [__meta_kubernetes_pod_label_finetune_dev_node, __meta_kubernetes_pod_label_finetune_dev_elastic]
          regex: 0;.*|.*;true
        # A pod that still pulls its image has an address already, and would count as down.
        - {action: keep, sourceLabels: [__meta_kubernetes_pod_phase], regex: Running}
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_label_finetune_dev_job], targetLabel: finetune_job}
      metricRelabelings:
        - {action: keep, sourceLabels: [__name__], regex: finetune_trainer_.+}
{{- end }}
