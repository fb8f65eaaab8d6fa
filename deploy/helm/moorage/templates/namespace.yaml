{{- if .Values.sessions.createNamespace }}
apiVersion: v1
kind: Namespace
metadata:
  name: {{ include "moorage.sessionsNamespace" . }}
  labels:
    pod-security.kubernetes.io/enforce: restricted
  annotations:
    # Deleting it would delete the sessions' files.
    helm.sh/resource-policy: keep
{{- end }}
