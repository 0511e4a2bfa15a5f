{{/* Takes a list of the root and a component's name. */}}
{{- define "tandem.labels" -}}
app.kubernetes.io/name: tandem
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/*
The rest take a dict that describes one kind of pod:
  root       The chart's root
  component  Its label: router, worker or draft
  key, own   The name of its part of the values, and that part
  source     The part of the values with its model and revision
  secrets    The keys in .Values.secrets of those that it mounts
  gpus       How many it needs on a GPU
  rdma       Whether it may lock memory
*/}}

{{- define "tandem.flags" -}}
{{- $values := .root.Values -}}
- {{ printf "--model=%s" .source.model | quote }}
{{- with .source.revision }}
- --revision={{ . }}
{{- end }}
{{- with .own.device }}
- --device={{ . }}
{{- end }}
- --host=0.0.0.0
- --log-format=json
- --drain-seconds={{ int $values.drainSeconds }}
{{- if $values.secrets.cluster }}
- --cluster-cert=/secrets/cluster/tls.crt
- --cluster-key=/secrets/cluster/tls.key
- --cluster-ca=/secrets/cluster/ca.crt
{{- end }}
{{- range .own.flags }}
- {{ . | quote }}
{{- end }}
{{- end }}

{{- define "tandem.env" -}}
{{- $values := .root.Values -}}
{{- $env := dict "TANDEM_ADMIN_PORT" "9090" }}
{{- with $values.secrets.huggingFace }}
{{- $_ := set $env "HF_TOKEN" (dict "valueFrom" (dict "secretKeyRef" (dict "name" . "key" "token"))) }}
{{- end }}
{{- range list $values.env .own.env }}
{{- range $name, $value := . }}
{{- $_ := set $env $name $value }}
{{- end }}
{{- end }}
{{- range $name, $value := $env }}
- name: {{ $name | quote }}
  {{- if kindIs "map" $value }}
  valueFrom: {{ toJson $value.valueFrom }}
  {{- else if kindIs "string" $value }}
  value: {{ $value | quote }}
  {{- else }}
  {{- /* `quote` alone would write 1048576 as 1.048576e+06. */}}
  value: {{ toJson $value | quote }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "tandem.resources" -}}
{{- $resources := deepCopy (.own.resources | default dict) }}
{{- if eq (.own.device | default "") "cuda" }}
{{- $resources = merge $resources (dict "limits" (dict .own.gpuResource (int .gpus))) }}
{{- $limit := get $resources.limits .own.gpuResource }}
{{- if lt (int $limit) (int .gpus) }}
{{- fail (printf "%s.resources.limits has %v of %s, but each of a pod's %d ranks needs one; leave it out" .key $limit .own.gpuResource (int .gpus)) }}
{{- end }}
{{- end }}
{{- toJson $resources }}
{{- end }}

{{/* All of a container but its name, image, command and ports. */}}
{{- define "tandem.container" -}}
{{- $values := .root.Values -}}
env: {{- include "tandem.env" . | trim | nindent 2 }}
resources: {{ include "tandem.resources" . }}
startupProbe:
  httpGet: {path: /startupz, port: admin}
  periodSeconds: 2
  failureThreshold: {{ max 1 (div $values.workers.startupSeconds 2) }}
readinessProbe:
  httpGet: {path: /readyz, port: admin}
  periodSeconds: 2
  failureThreshold: 2
livenessProbe:
  httpGet: {path: /livez, port: admin}
  periodSeconds: 5
  timeoutSeconds: 5
  failureThreshold: 4
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  {{- if .rdma }}
  {{- /* Kubernetes gives added capabilities to root alone. See the command in workers.yaml. */}}
  runAsNonRoot: false
  runAsUser: 0
  capabilities: {drop: [ALL], add: [IPC_LOCK, SETUID]}
  {{- else }}
  capabilities: {drop: [ALL]}
  {{- end }}
volumeMounts:
  - {name: models, mountPath: /models}
  - {name: shared-memory, mountPath: /dev/shm}
  {{- range .secrets }}
  {{- if get $values.secrets . }}
  - {name: {{ kebabcase . }}, mountPath: /secrets/{{ kebabcase . }}, readOnly: true}
  {{- end }}
  {{- end }}
  {{- range .own.volumeMounts }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{- define "tandem.podMetadata" -}}
{{- $labels := include "tandem.labels" (list .root .component) | fromYaml -}}
labels: {{ merge $labels (.own.podLabels | default dict) | toJson }}
{{- with .own.podAnnotations }}
annotations: {{ toJson . }}
{{- end }}
{{- end }}

{{/* All of a pod's spec but its containers. */}}
{{- define "tandem.pod" -}}
{{- $values := .root.Values -}}
automountServiceAccountToken: false
# Their variables would read as flags in a release named tandem.
enableServiceLinks: false
terminationGracePeriodSeconds: {{ add $values.drainSeconds 15 }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with $values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- range $field := list "affinity" "nodeSelector" "priorityClassName" "runtimeClassName" "serviceAccountName" "tolerations" "topologySpreadConstraints" }}
{{- with get $.own $field }}
{{ $field }}: {{ toJson . }}
{{- end }}
{{- end }}
volumes:
  {{- if $values.modelClaim }}
  - {name: models, persistentVolumeClaim: {claimName: {{ $values.modelClaim | quote }}}}
  {{- else if not .own.storage }}
  - {name: models, emptyDir: {}}
  {{- end }}
  - {name: shared-memory, emptyDir: {medium: Memory}}
  {{- range $key := .secrets }}
  {{- with get $values.secrets $key }}
  - {name: {{ kebabcase $key }}, secret: {secretName: {{ . | quote }}}}
  {{- end }}
  {{- end }}
  {{- range .own.volumes }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{/* The claim for /models that each pod keeps, unless all share one. */}}
{{- define "tandem.claims" -}}
{{- if not .root.Values.modelClaim -}}
volumeClaimTemplates:
  - metadata: {name: models}
    spec:
      accessModes: [ReadWriteOnce]
      {{- with .own.storage.className }}
      storageClassName: {{ . | quote }}
      {{- end }}
      resources:
        requests: {storage: {{ .own.storage.size | quote }}}
{{- end }}
{{- end }}
