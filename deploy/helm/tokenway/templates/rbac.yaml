apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "tokenway.metadata" . | nindent 2 }}
{{- with include "tokenway.watched" . }}
{{- $kind := eq . "*" | ternary "ClusterRole" "Role" }}
{{- /* Releases of one name, in different namespaces, can watch the same pods. */}}
{{- $name := printf "%s:%s" $.Release.Namespace (include "tokenway.name" $) }}
{{- $metadata := dict "name" $name "labels" (include "tokenway.selector" $ | fromYaml) }}
{{- if ne . "*" }}{{ $_ := set $metadata "namespace" . }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  {{- toYaml $metadata | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  {{- toYaml $metadata | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ $name | quote }}
subjects:
  - kind: ServiceAccount
    name: {{ include "tokenway.name" $ }}
    namespace: {{ $.Release.Namespace | quote }}
{{- end }}
