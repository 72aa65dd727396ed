{{- if gt (int .Values.replicas) 1 }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "tokenway.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  # A router with no workers is unready, and must not hold up a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "tokenway.selector" . | nindent 6 }}
{{- end }}
