apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "moorage.labels" . | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "moorage.labels" . | nindent 4 }}
  ports:
    - name: http
      port: {{ .Values.service.port }}
      targetPort: http
