"""Starts etcd, kube-apiserver, kube-controller-manager and kube-scheduler."""

import json
import secrets
import subprocess
import sys
import time
from pathlib import Path

ADDRESS = "127.0.0.1"
_START_SECONDS = 120


def start(folder: Path) -> Path:
    """Returns the administrator's kubeconfig, once pods can be created."""
    kubeconfig = _write_credentials(folder)
    client = ["--kubeconfig", str(kubeconfig), "--leader-elect=false", "--secure-port=0"]
    daemons = [
        _daemon(folder, "etcd", "--data-dir=etcd", "--unsafe-no-fsync"),
        _daemon(
            folder,
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            f"--advertise-address={ADDRESS}",
            "--endpoint-reconciler-type=none",  # which would refuse a loopback address
            "--tls-cert-file=cert.pem",
            "--tls-private-key-file=key.pem",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--service-account-key-file=key.pem",
            "--service-account-signing-key-file=key.pem",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
            "--allow-privileged",
        ),
    ]
    _await(folder, daemons, "get", "--raw=/readyz")
    daemons += [
        _daemon(
            folder,
            "kube-controller-manager",
            *client,
            "--root-ca-file=cert.pem",
            "--service-account-private-key-file=key.pem",
            "--flex-volume-plugin-dir=flex",
        ),
        _daemon(folder, "kube-scheduler", *client),
    ]
    _await(folder, daemons, "get", "serviceaccount", "default")
    return kubeconfig


def _write_credentials(folder: Path) -> Path:
    request = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -days 30 -subj /CN=kubernetes"
    subprocess.run(
        [*request.split(), "-addext", f"subjectAltName=IP:{ADDRESS}"], cwd=folder, check=True, capture_output=True
    )
    token = secrets.token_hex(16)
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    server = {"server": f"https://{ADDRESS}:6443", "certificate-authority": str(folder / "cert.pem")}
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


def _daemon(folder: Path, program: str, *arguments: str) -> tuple[str, subprocess.Popen[bytes]]:
    with (folder / f"{program}.log").open("wb") as log:
        return program, subprocess.Popen(
            [program, *arguments], cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )


def _await(folder: Path, daemons: list[tuple[str, subprocess.Popen[bytes]]], *query: str) -> None:
    kubectl = ["kubectl", "--kubeconfig=kubeconfig", "--cache-dir=kubectl-cache", *query]
    deadline = time.monotonic() + _START_SECONDS
    while subprocess.run(kubectl, cwd=folder, capture_output=True, check=False).returncode:
        dead = [name for name, process in daemons if process.poll() is not None]
        if dead or time.monotonic() > deadline:
            name = dead[0] if dead else daemons[-1][0]
            sys.exit(f"{name} did not start:\n{(folder / f'{name}.log').read_text()[-3000:]}")
        time.sleep(0.3)
