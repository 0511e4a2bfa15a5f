{{/* Takes a list of the root and a component's name. */}}
{{- define "tandem.labels" -}}
app.kubernetes.io/name: tandem
app.kubernetes.io/instance: {{ (first .).Release.Name }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "tandem.flags" -}}
- --host=0.0.0.0
- --log-format=json
- --drain-seconds={{ .Values.drainSeconds }}
{{- if .Values.secrets.cluster }}
- --cluster-cert=/secrets/cluster/tls.crt
- --cluster-key=/secrets/cluster/tls.key
- --cluster-ca=/secrets/cluster/ca.crt
{{- end }}
{{- end }}

{{/* The next two take a dict of "root", "secrets" (their keys in the values) and "startupSeconds". */}}
{{- define "tandem.container" -}}
{{- $values := .root.Values -}}
env:
  - {name: TANDEM_ADMIN_PORT, value: "9090"}
  {{- with $values.secrets.huggingFace }}
  - name: HF_TOKEN
    valueFrom: {secretKeyRef: {name: {{ . | quote }}, key: token}}
  {{- end }}
startupProbe:
  httpGet: {path: /startupz, port: admin}
  periodSeconds: 2
  failureThreshold: {{ max 1 (div .startupSeconds 2) }}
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
  capabilities: {drop: [ALL]}
volumeMounts:
  - {name: models, mountPath: /models}
  - {name: shared-memory, mountPath: /dev/shm}
  {{- range .secrets }}
  {{- if get $values.secrets . }}
  - {name: {{ kebabcase . }}, mountPath: /secrets/{{ kebabcase . }}, readOnly: true}
  {{- end }}
  {{- end }}
{{- end }}

{{- define "tandem.pod" -}}
{{- $values := .root.Values -}}
automountServiceAccountToken: false
# Their variables would read as flags in a release named tandem.
enableServiceLinks: false
terminationGracePeriodSeconds: {{ add $values.drainSeconds 15 }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
volumes:
  - name: models
    {{- if $values.modelClaim }}
    persistentVolumeClaim: {claimName: {{ $values.modelClaim | quote }}}
    {{- else }}
    emptyDir: {}
    {{- end }}
  - {name: shared-memory, emptyDir: {medium: Memory}}
  {{- range $key := .secrets }}
  {{- with get $values.secrets $key }}
  - {name: {{ kebabcase $key }}, secret: {secretName: {{ . | quote }}}}
  {{- end }}
  {{- end }}
{{- end }}
