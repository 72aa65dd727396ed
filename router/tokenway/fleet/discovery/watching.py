"""Signs in to the cluster, lists the pods that match a selector, and watches them."""

import asyncio
import logging
import os
import random
from collections.abc import Callable, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import Any

from lightkube import ALL_NS, ApiError, AsyncClient, KubeConfig
from lightkube.resources.core_v1 import Pod

from tokenway.config import RouterConfig
from tokenway.config.options import ConfigError

logger = logging.getLogger(__name__)

# Also how long a connection that died in silence can go unnoticed.
_WATCH_SECONDS = 300
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0
_PODS_IN_A_PAGE = 250
_EXPIRED, _FORBIDDEN = 410, 403

SERVICE_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"


@dataclass(frozen=True, slots=True)
class ReadyPod:
    uid: str
    name: str
    ip: str
    bootstrap_port: str | None


class PodWatch:
    """While the API server is away, `ready` keeps what was last seen."""

    def __init__(
        self,
        client: AsyncClient,
        labels: Mapping[str, str],
        config: RouterConfig,
        on_change: Callable[[], None],
    ) -> None:
        self.ready: dict[str, ReadyPod] = {}
        self._client = client
        namespace = config.service_discovery_namespace
        self._query: dict[str, Any] = {"namespace": namespace or ALL_NS, "labels": dict(labels)}
        self._annotation = config.bootstrap_port_annotation
        self._on_change = on_change
        selector = ",".join(f"{key}={value}" for key, value in labels.items())
        self._subject = f"pods with {selector} in {namespace or 'every namespace'}"
        self._problem: str | None = None

    async def run(self) -> None:
        pause = _FIRST_PAUSE
        while True:
            began = monotonic()
            try:
                await self._watch(await self._list())
            except Exception as error:  # Whatever the cluster answers, the watch must go on.
                self._note(error)
            if monotonic() - began > _LONGEST_PAUSE * 2:
                pause = _FIRST_PAUSE
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            pause = min(pause * 2, _LONGEST_PAUSE)

    async def _list(self) -> str:
        listing = self._client.list(Pod, chunk_size=_PODS_IN_A_PAGE, **self._query)
        ready = {pod.uid: pod async for item in listing if (pod := self._if_ready(item))}
        logger.log(
            logging.DEBUG if ready and not self._problem else logging.INFO,
            "%d %s are ready",
            len(ready),
            self._subject,
        )
        self.ready, self._problem = ready, None
        self._on_change()
        return listing.resourceVersion

    async def _watch(self, version: str) -> None:
        events: Any = self._client.watch(Pod, resource_version=version, **self._query)
        with suppress(TimeoutError):
            async with asyncio.timeout(_WATCH_SECONDS), aclosing(events):
                async for kind, item in events:
                    pod = None if kind == "DELETED" else self._if_ready(item)
                    earlier = self.ready.pop(item.metadata.uid, None)
                    if pod:
                        self.ready[pod.uid] = pod
                    if pod != earlier:
                        self._on_change()

    def _if_ready(self, pod: Pod) -> ReadyPod | None:
        metadata, status = pod.metadata, pod.status
        if not metadata or metadata.deletionTimestamp or not status or not status.podIP:
            return None
        conditions = {condition.type: condition.status for condition in status.conditions or ()}
        if status.phase != "Running" or conditions.get("Ready") != "True":
            return None
        port = (metadata.annotations or {}).get(self._annotation)
        name = f"{metadata.namespace}/{metadata.name}"
        return ReadyPod(str(metadata.uid), name, status.podIP, port)

    def _note(self, error: Exception) -> None:
        code = error.status.code if isinstance(error, ApiError) else None
        problem = str(error).partition("\n")[0] or type(error).__name__
        if code == _EXPIRED:
            logger.debug("the watch on %s has expired", self._subject)
        elif problem != self._problem:
            self._problem = problem
            advice = "; it needs `list` and `watch` on pods there" if code == _FORBIDDEN else ""
            logger.warning("cannot follow %s, and will retry: %s%s", self._subject, problem, advice)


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
