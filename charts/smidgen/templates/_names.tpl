{{- define "smidgen.fullname" -}}
{{ ternary .Release.Name (printf "%s-smidgen" .Release.Name) (contains "smidgen" .Release.Name) }}
{{- end }}

{{/* KServe copies these to the pods, so they hold no version: a new chart alone must not restart a model. */}}
{{- define "smidgen.labels" -}}
app.kubernetes.io/name: smidgen
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}
