# Written by `make generate`. Do not edit.

# Where the operator and the bundled runtimes come from.
images:
  # Put before each image's name, such as `registry.example.com/ml`.
  registry: ""
  # The tag of all images. Empty, it is the chart's `appVersion`.
  tag: ""
  # Pins images by their names, such as `finetune-operator: sha256:...`.
  digests: {}
  # For the operator's image. Empty, Kubernetes chooses.
  pullPolicy: ""
  # For the operator's image: Secrets in the release's namespace.
  pullSecrets: []
  # For the bundled runtimes' images: Secrets that each namespace with jobs must have.
  runtimePullSecrets: []

# At most 100 namespaces whose jobs this release runs. They must exist. Empty, it runs those of all.
namespaces: []

# False for each release but the first of a cluster, or if you apply the CRDs yourself.
installCrds: true

# False for each release but the first of a cluster, or if you apply all runtimes yourself.
installRuntimes: true

# The `spec` of a FineTuneRuntime for each name. A bundled one is merged with it; `enabled: false` removes one.
runtimes: {}

# False takes the user, group and `fsGroup` out of the bundled runtimes, so that OpenShift can assign them.
runtimeUser: true

# What a job may ask for beyond what its runtime sets. In a list, `*` stands for any name.
allow:
  # Lets jobs have `hostPath` volumes, and others that the node mounts directly, such as `nfs`.
  hostPaths: false
  # Lets jobs have `hostNetwork`, `hostPID`, `hostIPC`, host ports, and probes or hooks with a `host`.
  hostNamespaces: false
  # Lets jobs have privileged containers, sysctls, other security profiles and `system-` priority classes.
  privileges: false
  # Lets jobs run as user 0.
  root: false
  # The capabilities that jobs may add, or `*` for any.
  capabilities: []
  # The service accounts that jobs may name besides `default`, or `*` for any.
  serviceAccounts: []
  # The most nodes that one job may ask for.
  maxNodes: 4096

# Adds the right to run jobs to the roles `edit` and `admin`, and the right to see them to `view`.
aggregateRoles: true

# Groups that may list the runtimes, with their pod templates. A role in a namespace cannot give that right.
runtimeReaders: []

# Lets the operator manage PodGroups, for runtimes that set `gangScheduling`.
gangScheduling:
  # Those of the scheduler-plugins project.
  coscheduling: false
  # Those of Volcano.
  volcano: false

# Lets the operator get Kueue's Workloads, so that a queued job's status says why it waits.
readKueueWorkloads: true

# Objects for Prometheus and Grafana.
monitoring:
  # Needs the CRDs of the Prometheus Operator.
  serviceMonitor:
    # Scrapes the operator.
    enabled: false
  # Needs them too.
  podMonitor:
    # Scrapes node 0 of each job.
    enabled: false
  # Needs them too.
  prometheusRule:
    # Alerts on what the two monitors scrape.
    enabled: false
    # The names of alerts to leave out.
    disabledAlerts: []
  # For these three objects: the labels by which your Prometheus selects them.
  labels: {}
  # The time between two scrapes.
  intervalSeconds: 30
  # For Grafana.
  dashboard:
    # Adds a ConfigMap with the dashboard.
    enabled: false
    # The labels by which Grafana's sidecar finds it.
    labels: {grafana_dashboard: '1'}

# The operator's log: `text`, or `json` for one object a line.
logFormat: text

# How often the operator asks a running job for its progress, and so how often it writes it.
progressIntervalSeconds: 15

# Limits the operator's requests for jobs. With 0, only the API server's own priority and fairness does.
apiRequestsPerSecond: 0

# One replica leads. Another takes over within 20 seconds if it dies.
replicas: 2

# For the operator's pods.
podDisruptionBudget:
  # Lets a drain take only one replica at a time.
  enabled: true

# For the operator's pods.
networkPolicy:
  # Lets the operator reach only the API server and the jobs' progress port, and lets in only `metricsFrom`.
  enabled: false
  # Who may read the operator's metrics, as the peers of a NetworkPolicy. Empty, nobody.
  metricsFrom: []
  # The addresses of `kubectl get endpoints kubernetes`, as blocks such as `10.0.0.2/32`. Empty, any address.
  apiServerCidrs: []
  # Its ports.
  apiServerPorts: [443, 6443]

# For the jobs' pods.
jobNetworkPolicy:
  # Gives each job a NetworkPolicy, unless its `spec.networkPolicy` is false.
  enabled: true
  # Who besides the operator may read a job's progress port, such as Prometheus, as the peers of a NetworkPolicy.
  metricsFrom: []

# Of the operator's container.
resources: {limits: {memory: 512Mi}, requests: {cpu: 100m, memory: 128Mi}}

# Of the operator's pods.
nodeSelector: {}

# Of the operator's pods.
tolerations: []

# Of the operator's pods. They spread over nodes without one.
affinity: {}

# Of the operator's pods. Give them a higher one than jobs have, or a job can preempt them.
priorityClassName: ""

# Of the operator's pods. The chart's own labels win.
podLabels: {}

# Of the operator's pods.
podAnnotations: {}
