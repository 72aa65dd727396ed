image:
  # Built from deploy/Dockerfile, and pushed to a registry of yours.
  repository: tokenway
  # The chart's appVersion, if empty.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

replicas: 1
# In each replica. Each can use one core.
processes: 1
# The Valkey or Redis through which replicas share state. A URL with a password goes in the Secret.
stateUrl: ""

# A Secret of yours. Its keys become variables: TOKENWAY_API_KEY, TOKENWAY_ADMIN_API_KEY,
# TOKENWAY_WORKER_API_KEY, TOKENWAY_STATE_URL, HF_TOKEN.
secretName: ""

# The --tenants-file. A change to it reaches the running pods. Give `secretName` or `list`.
tenants:
  # A Secret of yours, other than the one above, that holds the file.
  secretName: ""
  # The file's key in the Secret.
  key: tenants.yaml
  # The tenants themselves, of which the chart makes a Secret. Helm keeps a copy of its values,
  # so write each key as sha256:HEX.
  list: null

# The --state-dir: a volume on which stored responses and sessions outlast the pod. It is for one
# replica, and each update then stops the router for a while. Give `size` or `existingClaim`.
stateDir:
  # Makes a claim, such as 2Gi, which stays when the release is uninstalled.
  size: ""
  # The cluster's default, if empty. SQLite needs a disk, and not a network file system.
  storageClass: ""
  existingClaim: ""
  # The group that may write the volume. 0 leaves it to a cluster that assigns one.
  fsGroup: 10001

# :: on an IPv6 cluster.
host: 0.0.0.0
port: 30000
# 0 serves no gRPC.
grpcPort: 0
service:
  type: ClusterIP
  annotations: {}

metrics:
  # Lets Prometheus reach the port, and annotates the pods for it. The Service never exposes it.
  enabled: true
  port: 29000
  # Needs the Prometheus Operator.
  podMonitor: false

# A selector turns discovery on. Give `selector`, or the other two.
discovery:
  selector: {}
  prefillSelector: {}
  decodeSelector: {}
  # The release's, if empty. "*" is every namespace, and takes a ClusterRole.
  namespace: ""
  port: 30000
  protocol: auto

drain:
  # A pod that must stop still takes requests for this long, while it leaves the Service.
  delaySeconds: 5
  # Then its open requests have this long to finish.
  seconds: 180

# Any other setting, as in a --config file.
config: {}

# By default a core and 512 MiB are requested for each process.
resources: {}
env: []
volumes: []
volumeMounts: []
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
