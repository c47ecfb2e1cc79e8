"""Finds the cluster, the credentials and the namespace as kubectl does. It never guesses an address."""

import contextlib
import logging
import os
from collections.abc import Iterator
from logging.handlers import BufferingHandler
from pathlib import Path

import yaml
from kubernetes.client import Configuration
from kubernetes.config import ConfigException, load_incluster_config
from kubernetes.config.incluster_config import SERVICE_HOST_ENV_NAME, SERVICE_TOKEN_FILENAME
from kubernetes.config.kube_config import KubeConfigLoader, KubeConfigMerger

from finetune_client.errors import ClusterError

_LOCALLY = 'To train on this machine, use `finetune run` or Client(backend="local").'


def find_access(kubeconfig: str | None, context: str | None) -> tuple[Configuration, str]:
    """Also returns the default namespace."""
    named = kubeconfig or os.environ.get("KUBECONFIG")
    places = named or "~/.kube/config"
    try:
        paths = [Path(place).expanduser() for place in places.split(os.pathsep) if place]
        if files := [str(path) for path in paths if path.is_file() and path.stat().st_size]:
            return _from_files(files, context)
        if not (named or context) and os.environ.get(SERVICE_HOST_ENV_NAME) and Path(SERVICE_TOKEN_FILENAME).exists():
            return _from_pod()
    except yaml.YAMLError as error:
        # Its own text would quote the line, which may hold a token.
        mark = getattr(error, "problem_mark", None)
        raise ClusterError(
            f"The kubeconfig {places} is not YAML{f', at line {mark.line + 1}' if mark else ''}."
        ) from None
    except (ConfigException, OSError, ValueError) as error:
        raise ClusterError(f"The kubeconfig {places} cannot be used: {' '.join(str(error).split())}") from None
    except (AttributeError, LookupError, TypeError):
        raise ClusterError(f"{places} is not a kubeconfig.") from None
    raise ClusterError(f"There is no kubeconfig at {places}. Set KUBECONFIG to your cluster's. {_LOCALLY}")


def _from_files(files: list[str], context: str | None) -> tuple[Configuration, str]:
    merged = KubeConfigMerger(os.pathsep.join(files))
    # The library would take the last file's current context, where kubectl takes the first.
    context = context or next(
        filter(None, (file.get("current-context") for file in merged.config_files.values())), None
    )
    known = [entry["name"] for entry in merged.config["contexts"]]
    if context not in known:
        missing = f"no context {context}" if context else "no current context"
        raise ClusterError(
            f"The kubeconfig has {missing}. Choose one with --context: it has {', '.join(known) or 'none'}."
        )
    loader = KubeConfigLoader(merged.config, context, config_base_path=None, config_persister=merged.save_changes)
    configuration = Configuration(host="")  # in place of localhost
    with _logged_errors() as errors:
        loader.load_and_set(configuration)
    if errors:
        cause = " ".join(errors[0].getMessage().split())
        raise ClusterError(f"The context {context} cannot log in, because its credential plugin failed: {cause}")
    if not configuration.host.startswith(("https://", "http://")):
        raise ClusterError(f"The cluster of the context {context} needs a server that begins with https://.")
    return configuration, loader.current_context["context"].get("namespace") or "default"


def _from_pod() -> tuple[Configuration, str]:
    configuration = Configuration(host="")
    load_incluster_config(configuration)
    return configuration, Path(SERVICE_TOKEN_FILENAME).with_name("namespace").read_text().strip()


@contextlib.contextmanager
def _logged_errors() -> Iterator[list[logging.LogRecord]]:
    """The library only logs that a plugin failed, and continues with no credentials."""
    handler = BufferingHandler(capacity=100)
    handler.addFilter(lambda record: record.module == "kube_config" and record.levelno >= logging.ERROR)
    logging.root.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logging.root.removeHandler(handler)
