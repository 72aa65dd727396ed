{{- if and .Values.metrics.enabled .Values.metrics.podMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "tokenway.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "tokenway.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
{{- end }}
