"""Starts etcd, kube-apiserver, kube-controller-manager and kube-scheduler."""

import json
import secrets
from pathlib import Path

from hack.cluster import network
from hack.cluster.programs import Daemon, await_ready, kubectl, run, succeeds


def start(folder: Path, address: str, controller_names: str) -> Path:
    """Returns the administrator's kubeconfig, once pods can be created."""
    kubeconfig = _write_credentials(folder, address)
    store = Daemon(folder, "etcd", "--data-dir=etcd", "--unsafe-no-fsync")
    server = Daemon(
        folder,
        "kube-apiserver",
        "--etcd-servers=http://127.0.0.1:2379",
        f"--advertise-address={address}",
        "--endpoint-reconciler-type=none",  # which would refuse a loopback address
        "--tls-cert-file=cert.pem",
        "--tls-private-key-file=key.pem",
        "--token-auth-file=tokens.csv",
        "--authorization-mode=RBAC",
        f"--service-cluster-ip-range={network.SERVICES}",
        "--service-account-key-file=key.pem",
        "--service-account-signing-key-file=key.pem",
        "--service-account-issuer=https://kubernetes.default.svc",
        "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
        "--kubelet-preferred-address-types=InternalIP",
        "--allow-privileged",
    )
    await_ready(lambda: succeeds(*kubectl(folder), "get", "--raw=/readyz"), store, server)
    client = ["--kubeconfig", str(kubeconfig), "--leader-elect=false", "--secure-port=0"]
    scheduler = Daemon(folder, "kube-scheduler", *client)
    controllers = Daemon(
        folder,
        "kube-controller-manager",
        *client,
        f"--controllers={controller_names}",
        "--root-ca-file=cert.pem",
        "--service-account-private-key-file=key.pem",
        "--flex-volume-plugin-dir=flex",
    )
    await_ready(lambda: succeeds(*kubectl(folder), "get", "serviceaccount", "default"), scheduler, controllers)
    return kubeconfig


def _write_credentials(folder: Path, address: str) -> Path:
    run(
        *["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "30", "-subj", "/CN=kubernetes"],
        *["-keyout", str(folder / "key.pem"), "-out", str(folder / "cert.pem")],
        *["-addext", f"subjectAltName=IP:{address},IP:{network.API_SERVICE}"],
    )
    token = secrets.token_hex(16)
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    server = {"server": f"https://{address}:{network.API_PORT}", "certificate-authority": str(folder / "cert.pem")}
    settings = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "admin", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
        "current-context": "test",
    }
    kubeconfig = folder / "kubeconfig"
    kubeconfig.write_text(json.dumps(settings))
    kubeconfig.chmod(0o600)
    return kubeconfig
