{{- with .Values.stateDir }}
{{- if .size }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "tokenway.metadata" $ | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: {{ quote .size }}}
  {{- with .storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}
