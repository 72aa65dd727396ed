{{- define "tokenway.name" -}}
{{- contains "tokenway" .Release.Name | ternary .Release.Name (print .Release.Name "-tokenway") | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "tokenway.selector" -}}
app.kubernetes.io/name: tokenway
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "tokenway.metadata" -}}
name: {{ include "tokenway.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "tokenway.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Where pods are watched. Empty without discovery. */}}
{{- define "tokenway.watched" -}}
{{- with .Values.discovery }}
{{- if or .selector .prefillSelector .decodeSelector }}{{ .namespace | default $.Release.Namespace }}{{ end }}
{{- end }}
{{- end }}

{{/* The Secret that holds the tenants file. Empty without one. */}}
{{- define "tokenway.tenantsSecret" -}}
{{- with .Values.tenants }}
{{- /* An empty list counts, or removing the last tenant would open the router to all. */}}
{{- $isListed := kindIs "slice" .list }}
{{- if and $isListed .secretName }}{{ fail "give tenants.list or tenants.secretName, not both" }}{{ end }}
{{- if $isListed }}{{ include "tokenway.name" $ }}-tenant-list{{ else }}{{ .secretName }}{{ end }}
{{- end }}
{{- end }}

{{/* The claim that holds the store. Empty without one. */}}
{{- define "tokenway.stateClaim" -}}
{{- with .Values.stateDir }}
{{- if and .existingClaim (or .size .storageClass) }}
{{- fail "stateDir.existingClaim does not go with stateDir.size or stateDir.storageClass" }}
{{- end }}
{{- if and .storageClass (not .size) }}{{ fail "stateDir.storageClass needs stateDir.size" }}{{ end }}
{{- if .size }}{{ include "tokenway.name" $ }}{{ else }}{{ .existingClaim }}{{ end }}
{{- end }}
{{- end }}

{{/* The router's --config file. */}}
{{- define "tokenway.config" -}}
{{- $v := .Values }}
{{- if contains "@" $v.stateUrl }}
{{- fail "stateUrl holds a password: put it in the Secret, as TOKENWAY_STATE_URL" }}
{{- end }}
{{- $own := dict "host" $v.host "port" $v.port "processes" $v.processes "shutdown_grace_period_secs" $v.drain.seconds }}
{{- $_ := set $own "prometheus_host" ($v.metrics.enabled | ternary $v.host "127.0.0.1") }}
{{- $_ = set $own "prometheus_port" $v.metrics.port }}
{{- with $v.grpcPort }}{{ $_ = set $own "grpc_port" . }}{{ end }}
{{- with $v.stateUrl }}{{ $_ = set $own "state_url" . }}{{ end }}
{{- if include "tokenway.tenantsSecret" . }}
{{- $_ = set $own "tenants_file" (print "/etc/tokenway-tenants/" $v.tenants.key) }}
{{- end }}
{{- if include "tokenway.stateClaim" . }}
{{- if or $v.stateUrl (gt (int $v.replicas) 1) }}
{{- fail "stateDir is for one replica without a stateUrl: replicas share their store through stateUrl alone" }}
{{- end }}
{{- /* A folder within the volume, so that the router makes it and only its user can read it. */}}
{{- $_ = set $own "state_dir" "/var/lib/tokenway/store" }}
{{- end }}
{{- with include "tokenway.watched" . }}
{{- $_ = set $own "service_discovery" true }}
{{- $_ = set $own "service_discovery_port" $v.discovery.port }}
{{- $_ = set $own "service_discovery_protocol" $v.discovery.protocol }}
{{- if ne . "*" }}{{ $_ = set $own "service_discovery_namespace" . }}{{ end }}
{{- with $v.discovery.selector }}{{ $_ = set $own "selector" . }}{{ end }}
{{- with $v.discovery.prefillSelector }}{{ $_ = set $own "prefill_selector" . }}{{ end }}
{{- with $v.discovery.decodeSelector }}{{ $_ = set $own "decode_selector" . }}{{ end }}
{{- if or $v.discovery.prefillSelector $v.discovery.decodeSelector }}
{{- $_ = set $own "pd_disaggregation" true }}
{{- end }}
{{- end }}
{{- range $key, $value := $v.config }}
{{- $name := $key | lower | replace "-" "_" }}
{{- if or (regexMatch "api_keys?$" $name) (eq $name "state_url") }}
{{- fail (printf "config.%s would be stored in a ConfigMap: put it in the Secret, as TOKENWAY_%s" $key (upper $name)) }}
{{- end }}
{{- if or (hasKey $own $name) (has $name (list "grpc_port" "service_discovery")) }}
{{- fail (printf "config.%s has a value of its own in this chart: see values.yaml" $key) }}
{{- end }}
{{- $_ = set $own $name $value }}
{{- end }}
{{- toYaml $own }}
{{- end }}
