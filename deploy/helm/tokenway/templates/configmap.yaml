apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "tokenway.metadata" . | nindent 2 }}
data:
  tokenway.yaml: |
    {{- include "tokenway.config" . | nindent 4 }}
