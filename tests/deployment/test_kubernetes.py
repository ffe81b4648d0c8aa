"""Each rendering against Kubernetes' schemas, and its parts against each other."""

from pathlib import PurePath

import kubernetes_validate
import pytest

from meanvc_service.settings import Settings
from tests.deployment.programs import VARIABLES, read_yaml, rendered
from tests.support import ROOT

OVERLAYS = [f"overlays/{folder.name}" for folder in sorted((ROOT / "k8s/overlays").iterdir())]
WORKLOADS = {"meanvc": "Deployment", "redis": "StatefulSet"}


@pytest.fixture(params=["base", *OVERLAYS])
def resources(request):
    return rendered(request.param)


def pod(resources, name="meanvc"):
    return resources[WORKLOADS[name], name]["spec"]["template"]["spec"]


def container(resources, name="meanvc"):
    (only,) = pod(resources, name)["containers"]
    return only


def variables(resources):
    (source,) = container(resources)["envFrom"]
    shared = resources["ConfigMap", source["configMapRef"]["name"]]["data"]
    return shared | {each["name"]: each.get("value") for each in container(resources)["env"]}


def selected(resources, labels):
    return [
        name
        for name, kind in WORKLOADS.items()
        if labels.items() <= resources[kind, name]["spec"]["template"]["metadata"]["labels"].items()
    ]


def listening(resources, name):
    return {(p["protocol"], p["containerPort"]) for p in container(resources, name)["ports"]}


def opened(rules):
    return {
        (port["protocol"], number)
        for rule in rules
        for port in rule["ports"]
        for number in range(port["port"], port.get("endPort", port["port"]) + 1)
    }


def test_schemas(resources):
    for resource in resources.values():
        if not resource["apiVersion"].startswith("monitoring.coreos.com/"):
            kubernetes_validate.validate(resource, "1.37", strict=True)


def test_the_schemas_catch_a_misspelt_field():
    budget = rendered("base")["PodDisruptionBudget", "meanvc"]
    with pytest.raises(kubernetes_validate.ValidationError, match="maxUnavailible"):
        kubernetes_validate.validate(budget | {"spec": {"maxUnavailible": 1}}, "1.37", strict=True)


def test_every_variable_is_a_setting(resources):
    names = list(variables(resources))
    assert set(names) - VARIABLES == {"REDIS_PASSWORD"}
    assert names.index("REDIS_PASSWORD") < names.index("MEANVC_REDIS_URL")  # or it is not expanded
    assert pod(resources)["enableServiceLinks"] is False


def test_secrets_are_left_to_the_operator_and_can_rotate(resources):
    assert "Secret" not in {kind for kind, _ in resources}
    (volume,) = [each["name"] for each in pod(resources)["volumes"] if "secret" in each]
    folder = str(PurePath(variables(resources)["MEANVC_TENANTS_FILE"]).parent)
    mount = {"name": volume, "mountPath": folder, "readOnly": True}
    assert mount in container(resources)["volumeMounts"]


def test_the_drain_ends_before_the_kill(resources):
    wait = container(resources)["lifecycle"]["preStop"]["sleep"]["seconds"]
    drain = float(variables(resources)["MEANVC_DRAIN_SECONDS"])
    assert pod(resources)["terminationGracePeriodSeconds"] >= wait + drain + 5


def test_cores_are_whole_and_guaranteed(resources):
    amounts = container(resources)["resources"]
    assert isinstance(amounts["limits"]["cpu"], int)
    assert amounts["limits"].items() <= amounts["requests"].items()


@pytest.mark.parametrize("name", WORKLOADS)
def test_pods_are_confined(resources, name):
    context = pod(resources, name)["securityContext"]
    assert (context["runAsNonRoot"], context["seccompProfile"]["type"]) == (True, "RuntimeDefault")
    assert container(resources, name)["securityContext"] == {
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"]},
    }


@pytest.mark.parametrize("name", WORKLOADS)
def test_selectors_and_ports_match(resources, name):
    service, policy = resources["Service", name]["spec"], resources["NetworkPolicy", name]["spec"]
    selectors = [resources[WORKLOADS[name], name]["spec"]["selector"], policy["podSelector"]]
    if name == "meanvc":
        selectors.append(resources["PodDisruptionBudget", name]["spec"]["selector"])
    for labels in [service["selector"], *(each["matchLabels"] for each in selectors)]:
        assert selected(resources, labels) == [name]
    named = {p.get("name"): p["containerPort"] for p in container(resources, name)["ports"]}
    (port,) = service["ports"]
    assert named[port["targetPort"]] == port["port"]
    assert opened(policy["ingress"]) == listening(resources, name)


def test_the_service_and_nothing_else_reaches_redis(resources):
    (inward,) = resources["NetworkPolicy", "redis"]["spec"]["ingress"]
    outward, dns = resources["NetworkPolicy", "meanvc"]["spec"]["egress"]
    for (peer,), name in [(inward["from"], "meanvc"), (outward["to"], "redis")]:
        assert selected(resources, peer["podSelector"]["matchLabels"]) == [name]
    ((_, port),) = listening(resources, "redis")
    assert (opened([outward]), opened([dns])) == ({("TCP", port)}, {("UDP", 53), ("TCP", 53)})
    assert variables(resources)["MEANVC_REDIS_URL"].endswith(f"@redis:{port}")


def test_the_ingress_offers_only_the_api(resources):
    (rule,) = resources["Ingress", "meanvc"]["spec"]["rules"]
    (path,) = rule["http"]["paths"]
    backend = path["backend"]["service"]
    (port,) = resources["Service", backend["name"]]["spec"]["ports"]
    assert (path["path"], backend["port"]["name"]) == ("/v1", port["name"])


def test_probes_ask_for_real_paths(server):
    probes = [v for name, v in container(rendered("base")).items() if name.endswith("Probe")]
    assert [server.http.get(each["httpGet"]["path"]).status_code for each in probes] == [200] * 3


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_monitoring_and_scaling(overlay):
    resources = rendered(overlay)
    service, monitor = resources["Service", "meanvc"], resources["ServiceMonitor", "meanvc"]["spec"]
    assert monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert monitor["endpoints"][0]["port"] == service["spec"]["ports"][0]["name"]
    rules = resources["PrometheusRule", "meanvc"]["spec"]
    assert rules == read_yaml("deploy/prometheus/alerts.yml"), "see the head of alerts.yaml"

    scaler = resources["HorizontalPodAutoscaler", "meanvc"]["spec"]
    target = scaler["scaleTargetRef"]
    assert "replicas" not in resources[target["kind"], target["name"]]["spec"]
    (offered,) = read_yaml("k8s/prometheus-adapter.yaml")["rules"]["custom"]
    assert scaler["metrics"][0]["pods"]["metric"]["name"] == offered["name"]["as"]


def test_every_webrtc_port_is_the_nodes_under_the_same_number():
    resources = rendered("overlays/webrtc")
    udp = Settings(webrtc_ports=variables(resources)["MEANVC_WEBRTC_PORTS"]).udp_ports
    ports = [port for port in container(resources)["ports"] if port["protocol"] == "UDP"]
    assert [(port["hostPort"], port["containerPort"]) for port in ports] == [(n, n) for n in udp]
    labels = resources["Namespace", "meanvc"]["metadata"]["labels"]
    assert labels["pod-security.kubernetes.io/enforce"] == "privileged"
