apiVersion: v1
kind: Service
metadata: {{- include "finetune.metadata" . | nindent 2 }}
spec:
  selector: {{- include "finetune.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: 8080, targetPort: metrics}
