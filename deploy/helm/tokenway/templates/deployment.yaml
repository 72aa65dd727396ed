{{- $v := .Values }}
{{- $config := include "tokenway.config" . }}
{{- $settings := fromYaml $config }}
{{- $tenants := include "tokenway.tenantsSecret" . }}
{{- $claim := include "tokenway.stateClaim" . }}
{{- $scheme := empty (or $settings.tls_cert_path $settings.server_cert_path) | ternary "HTTP" "HTTPS" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "tokenway.metadata" . | nindent 2 }}
spec:
  replicas: {{ $v.replicas }}
  strategy:
    {{- if $claim }}
    # A new pod on another node would wait for the old one's volume, and the old one for it.
    type: Recreate
    {{- else }}
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
    {{- end }}
  selector:
    matchLabels:
      {{- include "tokenway.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "tokenway.selector" . | nindent 8 }}
      annotations:
        # Most settings need a restart. The tenants do not, so they are no part of this.
        checksum/config: {{ sha256sum $config | quote }}
        {{- if $v.metrics.enabled }}
        prometheus.io/scrape: "true"
        prometheus.io/port: {{ $v.metrics.port | quote }}
        {{- end }}
        {{- with $v.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: {{ include "tokenway.name" . }}
      automountServiceAccountToken: {{ ne (include "tokenway.watched" .) "" }}
      enableServiceLinks: false
      # The last ten are for the errors that end whatever is still open.
      terminationGracePeriodSeconds: {{ add $v.drain.delaySeconds $v.drain.seconds 10 }}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
        {{- if and $claim $v.stateDir.fsGroup }}
        fsGroup: {{ int64 $v.stateDir.fsGroup }}
        fsGroupChangePolicy: OnRootMismatch
        {{- end }}
      containers:
        - name: router
          image: {{ printf "%s:%v" $v.image.repository ($v.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ $v.image.pullPolicy | quote }}
          args: [serve, --config, /etc/tokenway/tokenway.yaml]
          env: {{ toJson $v.env }}
          {{- with $v.secretName }}
          envFrom:
            - secretRef: {name: {{ quote . }}}
          {{- end }}
          ports:
            - {name: http, containerPort: {{ $v.port }}}
            {{- with $v.grpcPort }}
            - {name: grpc, containerPort: {{ . }}}
            {{- end }}
            {{- if $v.metrics.enabled }}
            - {name: metrics, containerPort: {{ $v.metrics.port }}}
            {{- end }}
          # A tokenizer may be downloaded before the port opens.
          startupProbe:
            httpGet: {path: /liveness, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /liveness, port: http, scheme: {{ $scheme }}}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readiness, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 5
          {{- with $v.drain.delaySeconds }}
          lifecycle:
            preStop:
              sleep: {seconds: {{ . }}}
          {{- end }}
          {{- $requests := dict "cpu" $v.processes "memory" (printf "%dMi" (mul $v.processes 512)) }}
          resources: {{ $v.resources | default (dict "requests" $requests) | toJson }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/tokenway, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- if $tenants }}
            # The whole Secret, since the kubelet never updates a subPath.
            - {name: tokenway-tenants, mountPath: /etc/tokenway-tenants, readOnly: true}
            {{- end }}
            {{- if $claim }}
            - {name: tokenway-state, mountPath: /var/lib/tokenway}
            {{- end }}
            {{- with $v.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - {name: config, configMap: {name: {{ include "tokenway.name" . }}}}
        - {name: tmp, emptyDir: {}}
        {{- with $tenants }}
        - {name: tokenway-tenants, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- with $claim }}
        - {name: tokenway-state, persistentVolumeClaim: {claimName: {{ quote . }}}}
        {{- end }}
        {{- with $v.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      imagePullSecrets: {{ toJson $v.image.pullSecrets }}
      nodeSelector: {{ toJson $v.nodeSelector }}
      tolerations: {{ toJson $v.tolerations }}
      affinity: {{ toJson $v.affinity }}
