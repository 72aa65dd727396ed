"""Finds the cluster, and how to sign in to it."""

import os
from pathlib import Path

from lightkube import AsyncClient, KubeConfig

from tokenway.options import ConfigError

SERVICE_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"


def connect() -> AsyncClient:
    """A source that is named and unusable is an error: the next could be another cluster."""
    named = os.environ.get("KUBECONFIG", "").strip(os.pathsep).partition(os.pathsep)[0]
    in_pod = not named and os.environ.get("KUBERNETES_SERVICE_HOST")
    path = Path(SERVICE_ACCOUNT if in_pod else named or "~/.kube/config").expanduser()
    if not path.exists():
        raise ConfigError(
            f"--service-discovery: {path} does not exist; "
            "run in a pod with a service account's token, or set KUBECONFIG"
        )
    try:
        return AsyncClient(
            KubeConfig.from_service_account(path) if in_pod else KubeConfig.from_file(path)
        )
    except Exception as error:  # The client raises from several unrelated families.
        # A YAML error quotes the file, which holds credentials.
        reason = str(error).partition("\n")[0]
        raise ConfigError(
            f"--service-discovery: cannot use {path}: {type(error).__name__}: {reason}"
        ) from None
