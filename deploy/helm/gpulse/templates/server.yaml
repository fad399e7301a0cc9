{{- if .Values.server.enabled }}
{{- $distributed := .Values.distributed }}
{{- $roles := $distributed.enabled | ternary (dict "web" $distributed.webReplicas "worker" $distributed.workerReplicas "beat" 1) (dict "up" 1) }}
{{- $name := include "gpulse.fullname" . }}
{{- range $role, $replicas := $roles }}
{{- $servesHttp := has $role (list "up" "web") }}
{{- $component := $servesHttp | ternary "web" $role }}
{{- $fleet := $servesHttp | ternary (include "gpulse.fleet" $) "" }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ eq $role "up" | ternary $name (printf "%s-%s" $name $role) }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "gpulse.labels" (list $ $component) | nindent 4 }}
spec:
  replicas: {{ $replicas }}
  {{- if has $role (list "up" "beat") }}
  strategy: {type: Recreate}  # only one may run at a time
  {{- end }}
  selector:
    matchLabels: {{- include "gpulse.selectorLabels" (list $ $component) | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "gpulse.labels" (list $ $component) | fromYaml) $.Values.server.podLabels | toYaml | nindent 8 }}
      annotations: {{- merge (dict "checksum/fleet" (sha256sum $fleet)) $.Values.server.podAnnotations | toYaml | nindent 8 }}
    spec:
      {{- include "gpulse.podSettings" (list $ $.Values.server) | nindent 6 }}
      serviceAccountName: {{ include "gpulse.serviceAccount" $ | quote }}
      automountServiceAccountToken: {{ ne $role "beat" }}
      securityContext: {{- toYaml $.Values.server.podSecurityContext | nindent 8 }}
      {{- if $fleet }}
      initContainers:
        - name: apply-fleet
          args: [apply, /etc/gpulse/fleet/fleet.yaml{{ if $.Values.pruneFleet }}, --prune{{ end }}{{ if eq $role "up" }}, --alert-on-error{{ end }}]
          {{- include "gpulse.serverContainer" (list $ "apply") | nindent 10 }}
      {{- end }}
      containers:
        - name: gpulse
          {{- if $servesHttp }}
          args: [{{ $role }}, --host=0.0.0.0, --port=8470{{ if eq $role "up" }}, --no-agent{{ end }}]
          ports: [{name: http, containerPort: 8470}]
          # A migration of a long history takes minutes.
          startupProbe: {httpGet: {path: /healthz, port: http}, periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 360}
          readinessProbe: {httpGet: {path: /healthz, port: http}, periodSeconds: 10, timeoutSeconds: 5}
          {{- if eq $role "up" }}
          livenessProbe: {httpGet: {path: /healthz, port: http}, periodSeconds: 20, timeoutSeconds: 10, failureThreshold: 6}
          {{- else }}
          # Not /healthz, which fails while PostgreSQL is away. A restart would not cure that.
          livenessProbe: {tcpSocket: {port: http}, periodSeconds: 20, timeoutSeconds: 10, failureThreshold: 6}
          {{- end }}
          {{- else }}
          args: [{{ $role }}]
          # No liveness probe: this check fails while Redis is away, when a worker must go on paging.
          readinessProbe: {exec: {command: [gpulse, health, {{ $role }}]}, periodSeconds: 20, timeoutSeconds: 10}
          {{- end }}
          {{- include "gpulse.serverContainer" (list $ $role) | nindent 10 }}
      volumes:
        {{- if eq $role "up" }}
        - {name: data, persistentVolumeClaim: {claimName: {{ $.Values.persistence.existingClaim | default $name | quote }}}}
        {{- else }}
        - {name: data, emptyDir: {}}
        {{- end }}
        - {name: tmp, emptyDir: {}}
        {{- if $fleet }}
        - {name: fleet, configMap: {name: {{ $name }}-fleet}}
        {{- end }}
        {{- with $.Values.server.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
{{- end }}
