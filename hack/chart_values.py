"""The chart's values. Its values.yaml, its schema and docs/values.md are generated from these models."""

from typing import Annotated, Literal

from pydantic import Field

from finetune_api.base import DnsLabel, DnsName, JsonObject, Model
from finetune_api.pod_template import Image
from finetune_api.runtime import RuntimeSpec
from finetune_operator.policy.allow import Policy

Digest = Annotated[str, Field(pattern=r"^sha256:[0-9a-f]{64}$")]
Port = Annotated[int, Field(ge=1, le=65535)]
DISTINCT = Field(json_schema_extra={"uniqueItems": True})


class Images(Model):
    registry: Annotated[str, Field(pattern=r"^([^\s/]+(/[^\s/]+)*/?)?$")] = ""
    """Put before each image's name, such as `registry.example.com/ml`."""
    tag: Annotated[str, Field(pattern=r"^[-._a-zA-Z0-9]*$")] = ""
    """The tag of all images. Empty, it is the chart's `appVersion`."""
    digests: dict[str, Digest] = Field(default_factory=dict)
    """Pins images by their names, such as `finetune-operator: sha256:...`."""
    pull_policy: Literal["", "Always", "IfNotPresent", "Never"] = ""
    """For the operator's image. Empty, Kubernetes chooses."""
    pull_secrets: list[DnsName] = Field(default_factory=list)
    """For the operator's image: Secrets in the release's namespace."""
    runtime_pull_secrets: list[DnsName] = Field(default_factory=list)
    """For the bundled runtimes' images: Secrets that each namespace with jobs must have."""


class Runtime(RuntimeSpec):
    image: Image | None = None  # type: ignore[assignment]  # a bundled runtime has one already
    enabled: bool = True
    """False, the operator deletes the runtime, if this release wrote it."""


class DisruptionBudget(Model):
    enabled: bool = True
    """Lets a drain take only one replica at a time."""


class NetworkPolicy(Model):
    enabled: bool = False
    """Lets the operator reach only the API server and the jobs' progress port, and lets in only `metricsFrom`."""
    metrics_from: list[JsonObject] = Field(default_factory=list)
    """Who may read the operator's metrics, as the peers of a NetworkPolicy. Empty, nobody."""
    api_server_cidrs: list[Annotated[str, Field(pattern=r"^[0-9a-fA-F.:]+/[0-9]+$")]] = Field(default_factory=list)
    """The addresses of `kubectl get endpoints kubernetes`, as blocks such as `10.0.0.2/32`. Empty, any address."""
    api_server_ports: Annotated[list[Port], Field(min_length=1)] = Field(default=[443, 6443])
    """Its ports."""


class JobNetworkPolicy(Model):
    enabled: bool = True
    """Gives each job a NetworkPolicy, unless its `spec.networkPolicy` is false."""
    metrics_from: list[JsonObject] = Field(default_factory=list)
    """Who besides the operator may read a job's progress port, such as Prometheus, as the peers of a NetworkPolicy."""


class GangScheduling(Model):
    coscheduling: bool = False
    """Those of the scheduler-plugins project."""
    volcano: bool = False
    """Those of Volcano."""


class ServiceMonitor(Model):
    enabled: bool = False
    """Scrapes the operator."""


class PodMonitor(Model):
    enabled: bool = False
    """Scrapes node 0 of each job."""


class PrometheusRule(Model):
    enabled: bool = False
    """Alerts on what the two monitors scrape."""
    disabled_alerts: list[str] = Field(default_factory=list)
    """The names of alerts to leave out."""


class Dashboard(Model):
    enabled: bool = False
    """Adds a ConfigMap with the dashboard."""
    labels: dict[str, str] = Field(default={"grafana_dashboard": "1"})
    """The labels by which Grafana's sidecar finds it."""


class Monitoring(Model):
    service_monitor: ServiceMonitor = ServiceMonitor()
    """Needs the CRDs of the Prometheus Operator."""
    pod_monitor: PodMonitor = PodMonitor()
    """Needs them too."""
    prometheus_rule: PrometheusRule = PrometheusRule()
    """Needs them too."""
    labels: dict[str, str] = Field(default_factory=dict)
    """For these three objects: the labels by which your Prometheus selects them."""
    interval_seconds: Annotated[int, Field(ge=1)] = 30
    """The time between two scrapes."""
    dashboard: Dashboard = Dashboard()
    """For Grafana."""


class Values(Model):
    images: Images = Images()
    """Where the operator and the bundled runtimes come from."""
    namespaces: Annotated[list[DnsLabel], Field(max_length=100), DISTINCT] = Field(default_factory=list)
    """At most 100 namespaces whose jobs this release runs. They must exist. Empty, it runs those of all."""
    install_crds: bool = True
    """False for each release but the first of a cluster, or if you apply the CRDs yourself."""
    install_runtimes: bool = True
    """False for each release but the first of a cluster, or if you apply all runtimes yourself."""
    runtimes: dict[DnsName, Runtime] = Field(default_factory=dict)
    """The `spec` of a FineTuneRuntime for each name. A bundled one is merged with it; `enabled: false` removes one."""
    runtime_user: bool = True
    """False takes the user, group and `fsGroup` out of the bundled runtimes, so that OpenShift can assign them."""
    allow: Policy = Policy()
    """What a job may ask for beyond what its runtime sets. In a list, `*` stands for any name."""
    aggregate_roles: bool = True
    """Adds the right to run jobs to the roles `edit` and `admin`, and the right to see them to `view`."""
    runtime_readers: list[Annotated[str, Field(min_length=1)]] = Field(default_factory=list)
    """Groups that may list the runtimes, with their pod templates. A role in a namespace cannot give that right."""
    gang_scheduling: GangScheduling = GangScheduling()
    """Lets the operator manage PodGroups, for runtimes that set `gangScheduling`."""
    read_kueue_workloads: bool = True
    """Lets the operator get Kueue's Workloads, so that a queued job's status says why it waits."""
    monitoring: Monitoring = Monitoring()
    """Objects for Prometheus and Grafana."""
    log_format: Literal["text", "json"] = "text"
    """The operator's log: `text`, or `json` for one object a line."""
    progress_interval_seconds: Annotated[float, Field(ge=1)] = 15
    """How often the operator asks a running job for its progress, and so how often it writes it."""
    api_requests_per_second: Annotated[int, Field(ge=0)] = 0
    """Limits the operator's requests for jobs. With 0, only the API server's own priority and fairness does."""
    replicas: Annotated[int, Field(ge=0)] = 2
    """One replica leads. Another takes over within 20 seconds if it dies."""
    pod_disruption_budget: DisruptionBudget = DisruptionBudget()
    """For the operator's pods."""
    network_policy: NetworkPolicy = NetworkPolicy()
    """For the operator's pods."""
    job_network_policy: JobNetworkPolicy = JobNetworkPolicy()
    """For the jobs' pods."""
    resources: JsonObject = Field(
        default={"requests": {"cpu": "100m", "memory": "128Mi"}, "limits": {"memory": "512Mi"}}
    )
    """Of the operator's container."""
    node_selector: dict[str, str] = Field(default_factory=dict)
    """Of the operator's pods."""
    tolerations: list[JsonObject] = Field(default_factory=list)
    """Of the operator's pods."""
    affinity: JsonObject = Field(default_factory=dict)
    """Of the operator's pods. They spread over nodes without one."""
    priority_class_name: str = ""
    """Of the operator's pods. Give them a higher one than jobs have, or a job can preempt them."""
    pod_labels: dict[str, str] = Field(default_factory=dict)
    """Of the operator's pods. The chart's own labels win."""
    pod_annotations: dict[str, str] = Field(default_factory=dict)
    """Of the operator's pods."""
