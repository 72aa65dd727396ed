{{- if kindIs "slice" .Values.tenants.list }}
apiVersion: v1
kind: Secret
metadata:
  {{- set (include "tokenway.metadata" . | fromYaml) "name" (include "tokenway.tenantsSecret" .) | toYaml | nindent 2 }}
data:
  {{ quote .Values.tenants.key }}: {{ toYaml .Values.tenants.list | b64enc }}
{{- end }}
