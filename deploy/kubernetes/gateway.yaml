apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: moorage
  namespace: moorage
spec:
  accessModes: [ReadWriteOnce]
  # The class must give a block volume or a local disk. SQLite does not work on NFS, SMB or CephFS, which includes EFS,
  # Filestore and Azure Files, and the gateway refuses to start there. Name a class if the default is one of those.
  # storageClassName: standard
  resources:
    requests:
      storage: 10Gi
---
apiVersion: v1
kind: Service
metadata:
  name: moorage
  namespace: moorage
spec:
  selector:
    app.kubernetes.io/name: moorage
  ports:
    - name: http
      port: 8420
      targetPort: http
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: moorage
  namespace: moorage
spec:
  # Only one gateway can have a data directory. Sessions run on while it is replaced.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/name: moorage
  template:
    metadata:
      labels:
        app.kubernetes.io/name: moorage
    spec:
      serviceAccountName: moorage
      # Kubernetes would set MOORAGE_PORT and the like.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      initContainers:
        # The gateway finds the agents in its image, and so downloads none.
        - name: agents
          image: moorage
          command: [ln, -sfT, /opt/moorage/agents, /data/agents]
          # Add `limits` if the namespace has a quota on them.
          resources: &resources
            requests:
              cpu: 100m
              memory: 128Mi
          securityContext: &confined
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: data
              mountPath: /data
      containers:
        - name: gateway
          image: moorage
          command: [moorage, serve]
          env:
            - name: MOORAGE_LISTEN
              value: 0.0.0.0:8420
            - name: MOORAGE_CONFIG
              value: /etc/moorage/config.toml
            - name: MOORAGE_DATA_DIR
              value: /data
          envFrom:
            # ANTHROPIC_API_KEY and MOORAGE_API_KEY
            - secretRef:
                name: moorage
                optional: true
          ports:
            - name: http
              containerPort: 8420
          # It answers only after a pod has tested the network, which may have to pull the image.
          startupProbe:
            httpGet: &health
              path: /healthz
              port: http
            periodSeconds: 2
            failureThreshold: 180
          readinessProbe:
            httpGet: *health
          livenessProbe:
            httpGet: *health
            timeoutSeconds: 5
            failureThreshold: 6
          resources: *resources
          securityContext: *confined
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
          persistentVolumeClaim:
            claimName: moorage
        - name: config
          configMap:
            name: moorage
        - name: tmp
          emptyDir: {}
