{{- $isStateless := include "moorage.isStateless" . }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "moorage.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    {{- if $isStateless }}
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 1
    {{- else }}
    # Only one gateway can have a data directory. Sessions run on while it is replaced.
    type: Recreate
    {{- end }}
  selector:
    matchLabels: {{- include "moorage.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "moorage.labels" . | nindent 8 }}
      annotations:
        checksum/config: {{ include "moorage.config" . | sha256sum | quote }}
    spec:
      serviceAccountName: {{ .Release.Name }}
      # Kubernetes would set MOORAGE_PORT and the like.
      enableServiceLinks: false
      # Besides the turns' time, it covers the hook below (5 s) and the gateway's last writes (14 s at most).
      terminationGracePeriodSeconds: {{ add .Values.shutdownGraceSeconds 30 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      {{- with .Values.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      {{- with .Values.nodeSelector }}
      nodeSelector: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.tolerations }}
      tolerations: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- if $isStateless }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "moorage.labels" . | nindent 14 }}
      {{- end }}
      initContainers:
        # The gateway finds the agents in its image, and so downloads none.
        - name: agents
          image: {{ quote .Values.image }}
          command: [ln, -sfT, /opt/moorage/agents, /data/agents]
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext: {{- include "moorage.containerSecurity" . | nindent 12 }}
          volumeMounts:
            - name: data
              mountPath: /data
      containers:
        - name: gateway
          image: {{ quote .Values.image }}
          command: [moorage, serve]
          env:
            - name: MOORAGE_LISTEN
              value: 0.0.0.0:8420
            - name: MOORAGE_CONFIG
              value: /etc/moorage/config.toml
            - name: MOORAGE_DATA_DIR
              value: /data
            {{- with .Values.database.secret }}
            - name: MOORAGE_DATABASE
              valueFrom:
                secretKeyRef:
                  name: {{ quote . }}
                  key: {{ quote $.Values.database.key }}
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            - name: MOORAGE_REPLICA_LISTEN
              value: 0.0.0.0:8421
            - name: MOORAGE_REPLICA_ADDRESS
              value: $(POD_IP):8421
            {{- end }}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          envFrom:
            {{- with .Values.envSecret }}
            - secretRef:
                name: {{ quote . }}
                optional: true
            {{- end }}
            {{- with .Values.storage.secret }}
            - secretRef:
                name: {{ quote . }}
            {{- end }}
          ports:
            - name: http
              containerPort: 8420
            - name: replicas
              containerPort: 8421
          # It answers only after a pod has tested the network, which may have to pull the image.
          startupProbe:
            httpGet: &health
              path: /healthz
              port: http
            periodSeconds: 2
            failureThreshold: 180
          # This one fails while a replica is out of touch with the database.
          readinessProbe:
            httpGet:
              path: /readyz
              port: http
            periodSeconds: 3
            timeoutSeconds: 5
          livenessProbe:
            httpGet: *health
            timeoutSeconds: 5
            failureThreshold: 6
          {{- if $isStateless }}
          # The Service goes on sending requests to a pod for a moment after its deletion.
          lifecycle:
            preStop:
              exec:
                command: [sleep, "5"]
          {{- end }}
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext: {{- include "moorage.containerSecurity" . | nindent 12 }}
          volumeMounts:
            - name: data
              mountPath: /data
            - name: config
              mountPath: /etc/moorage
              readOnly: true
            - name: tmp
              mountPath: /tmp
      volumes:
        - name: data
          {{- if $isStateless }}
          emptyDir: {}
          {{- else }}
          persistentVolumeClaim:
            claimName: {{ .Values.persistence.existingClaim | default .Release.Name }}
          {{- end }}
        - name: config
          configMap:
            name: {{ .Release.Name }}
        - name: tmp
          emptyDir: {}
