apiVersion: v1
kind: Service
metadata:
  {{- include "tokenway.metadata" . | nindent 2 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type | quote }}
  selector:
    {{- include "tokenway.selector" . | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.port }}, targetPort: http}
    {{- with .Values.grpcPort }}
    - {name: grpc, port: {{ . }}, targetPort: grpc}
    {{- end }}
