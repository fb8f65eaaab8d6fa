# docs/deployment.md has the steps of an installation.

# Required. The gateway's image, with a tag. Sessions' pods also copy the runner and their agent out of it.
image: ""
# Required. The image in which sessions run, unless their profile names another.
sessionImage: ""
# The names of pull secrets. Each must exist in the gateway's namespace and in that of the sessions.
pullSecrets: []

# More than one needs both `database` and `storage`.
replicas: 1

# A Secret whose keys become the gateway's variables, such as ANTHROPIC_API_KEY and MOORAGE_API_KEY. It may be missing.
envSecret: moorage
# Further variables, as in a container's spec.
env: []

# The gateway's config file (docs/configuration.md). The chart adds the back end, the images and the values below.
config: ""

# The Secret, and the key in it, that has the URL of a PostgreSQL database. Without one, the gateway uses SQLite.
database:
  secret: ""
  key: url

# A Secret with MOORAGE_STORAGE=s3://BUCKET/PREFIX and the AWS_* variables that the bucket needs.
storage:
  secret: ""

# The volume of the data directory. With both `database` and `storage`, there is none.
persistence:
  size: 10Gi
  # It must give a block volume or a local disk. SQLite does not work on NFS, SMB or CephFS, which includes EFS,
  # Filestore and Azure Files, and the gateway refuses to start there. Empty means the cluster's default class.
  storageClass: ""
  # A claim to use in place of a new one.
  existingClaim: ""

# Sessions' pods have a namespace of their own, because whoever can create pods in one can read its secrets.
sessions:
  # Empty means the gateway's namespace followed by `-sessions`.
  namespace: ""
  createNamespace: true

# How long running turns get to finish when a gateway is told to stop. The pod's grace period follows from it.
shutdownGraceSeconds: 30

service:
  type: ClusterIP
  port: 8420

networkPolicy:
  # Who may connect to the gateway's API, as in a NetworkPolicy's `from`. Empty means the pods of every
  # namespace but that of the sessions. Add an `ipBlock` for a load balancer that is outside the cluster.
  from: []

serviceAccount:
  annotations: {}

# For each of the gateway's containers. Add `limits` if its namespace has a quota on them.
resources:
  requests:
    cpu: 100m
    memory: 128Mi

nodeSelector: {}
tolerations: []
