"""A real kube-apiserver and etcd on loopback. With no kubelet, a test sets each pod's status."""

import json
import secrets
import ssl
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress

import httpx2
import trustme
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.processes import free_port
from tests.support.tools import program

MERGE = {"Content-Type": "application/merge-patch+json"}


class ControlPlane:
    def __init__(self, folder):
        self.folder = folder
        self._programs = {name: program(name) for name in ("etcd", "etcdctl", "kube-apiserver")}
        self.port, self._etcd = free_port(), f"http://127.0.0.1:{free_port()}"
        self.url, self.ca = f"https://127.0.0.1:{self.port}", folder / "ca.crt"
        self.token = secrets.token_hex()
        self._write_credentials()
        self.admin = httpx2.Client(
            base_url=self.url,
            verify=ssl.create_default_context(cafile=self.ca),
            headers={"Authorization": f"Bearer {self.token}"},
            trust_env=False,
            timeout=60,
        )
        self._server = ExitStack()

    @contextmanager
    def running(self):
        peer = f"http://127.0.0.1:{free_port()}"
        flags = [
            f"--data-dir={self.folder}/etcd",
            *(f"--{kind}-client-urls={self._etcd}" for kind in ("listen", "advertise")),
            *(f"--{kind}-peer-urls={peer}" for kind in ("listen", "initial-advertise")),
            f"--initial-cluster=default={peer}",
        ]
        with self._process("etcd", flags), self._server, self.admin:
            self.start_server()
            yield self

    def start_server(self):
        folder = self.folder
        flags = f"""
            --etcd-servers={self._etcd} --secure-port={self.port}
            --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none
            --tls-cert-file={folder}/server.pem --tls-private-key-file={folder}/server.pem
            --token-auth-file={folder}/tokens.csv --authorization-mode=RBAC
            --service-account-issuer={self.url} --service-account-key-file={folder}/signing.pem
            --service-account-signing-key-file={folder}/signing.pem
            --service-cluster-ip-range=10.0.0.0/24 --enable-priority-and-fairness=false
        """
        # Watches end every second or two, and one from before etcd's compaction has expired.
        flags += "--min-request-timeout=1 --watch-cache=false"
        process = self._server.enter_context(self._process("kube-apiserver", flags.split()))
        while process.poll() is None:
            with suppress(httpx2.TransportError):
                if self.admin.get("/readyz").status_code == 200:
                    return
            time.sleep(0.1)
        raise AssertionError((folder / "kube-apiserver.log").read_text()[-2000:])

    def stop_server(self):
        self._server.close()

    def etcdctl(self, *arguments):
        command = [self._programs["etcdctl"], f"--endpoints={self._etcd}", "-w=json", *arguments]
        return subprocess.check_output(command, env={}, text=True)

    def forget_history(self):
        for _ in range(3):
            revision = json.loads(self.etcdctl("put", "/elsewhere", "x"))["header"]["revision"]
        self.etcdctl("compact", str(revision))

    def call(self, method, path, body=None, **options):
        response = self.admin.request(method, path, json=body, **options)
        assert response.is_success, response.text
        return response.json()

    def write_kubeconfig(self, path, token):
        cluster = {"server": self.url, "certificate-authority": str(self.ca)}
        kubeconfig = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
        }
        path.write_text(json.dumps(kubeconfig))
        return str(path)

    def _write_credentials(self):
        authority = trustme.CA()
        authority.cert_pem.write_to_path(self.ca)
        server = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
        server.write_to_path(self.folder / "server.pem")
        key = ec.generate_private_key(ec.SECP256R1()).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        )
        (self.folder / "signing.pem").write_bytes(key)
        (self.folder / "tokens.csv").write_text(f"{self.token},admin,admin,system:masters\n")

    @contextmanager
    def _process(self, name, flags):
        command = [self._programs[name], *flags]
        with (
            (self.folder / f"{name}.log").open("a") as log,
            subprocess.Popen(command, env={}, cwd=self.folder, stdout=log, stderr=log) as process,
        ):
            try:
                yield process
            finally:
                process.kill()


class Namespace:
    """A new one, which admits only pods that meet the `level` of Pod Security."""

    def __init__(self, plane, level="privileged"):
        self.plane, self.name = plane, "test-" + secrets.token_hex(4)
        self.path = f"/api/v1/namespaces/{self.name}"
        metadata = {"name": self.name, "labels": {"pod-security.kubernetes.io/enforce": level}}
        plane.call("POST", "/api/v1/namespaces", {"metadata": metadata})
        self.create("serviceaccounts", {"metadata": {"name": "default"}})

    def create(self, plural, body):
        return self.plane.call("POST", f"{self.path}/{plural}", body)

    def token(self, account):
        return self.create(f"serviceaccounts/{account}/token", {"spec": {}})["status"]["token"]

    def add_pod(self, name, ip, labels, *, ready=True, annotations=None):
        # Deleting a pod that is on a node only marks it, until its kubelet has stopped it.
        spec = {"nodeName": "node", "containers": [{"name": "engine", "image": "engine"}]}
        metadata = {"name": name, "labels": labels, "annotations": annotations}
        self.create("pods", {"metadata": metadata, "spec": spec})
        self.patch_pod(f"{name}/status", {"status": {"phase": "Running", "podIP": ip}})
        self.set_ready(name, ready)

    def set_ready(self, name, ready):
        conditions = [{"type": "Ready", "status": str(ready)}]
        self.patch_pod(f"{name}/status", {"status": {"conditions": conditions}})

    def patch_pod(self, name, changes):
        self.plane.call("PATCH", f"{self.path}/pods/{name}", changes, headers=MERGE)

    def delete_pod(self, name, grace=0):
        self.plane.call("DELETE", f"{self.path}/pods/{name}?gracePeriodSeconds={grace}")
