{{- $labels := include "tandem.labels" (list . "metrics") | fromYaml }}
{{- if .Values.serviceMonitor.enabled }}
---
# The admin port of every pod. It is apart from the routers' Service, which may be public.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-metrics
  labels: {{ toJson $labels }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{ omit $labels "app.kubernetes.io/component" | toJson }}
  ports:
    - {name: admin, port: 9090, targetPort: admin}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ .Release.Name }}
  labels: {{ merge (deepCopy .Values.serviceMonitor.labels) $labels | toJson }}
spec:
  selector:
    matchLabels: {{ toJson $labels }}
  jobLabel: app.kubernetes.io/instance
  endpoints:
    - port: admin
      interval: {{ .Values.serviceMonitor.interval | quote }}
      # Routers and workers give their load under the same names.
      relabelings:
        - sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]
          targetLabel: component
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboard
  labels: {{ merge (deepCopy .Values.dashboard.labels) $labels | toJson }}
data:
  tandem.json: {{ .Files.Get "dashboards/tandem.json" | toJson }}
{{- end }}
