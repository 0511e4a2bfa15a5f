"""A Kubernetes API server on loopback, and Helm to install the chart into it."""

import json
import ssl
import subprocess
import urllib.request
from contextlib import ExitStack

from harness.certificates import Authority
from harness.helm import CHART, environment, helm
from harness.network import free_port
from harness.server import eventually


class Kubernetes(ExitStack):
    """An API server with its store. Nothing runs the pods."""

    def __init__(self, folder):
        super().__init__()
        self.bin = environment("kubernetes", "tests/cluster/environment.yml") / "bin"
        self.folder = folder
        self.authority = Authority(folder)

    def start(self, program, **flags):
        words = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        log = self.enter_context((self.folder / f"{program}.log").open("w"))
        self.callback(
            self.enter_context(subprocess.Popen([self.bin / program, *words], stderr=log)).kill
        )

    def launch(self):
        store, port = f"http://127.0.0.1:{free_port()}", free_port()
        self.url = f"https://127.0.0.1:{port}"
        certificate, key = self.authority.issue("api")
        (self.folder / "tokens").write_text("token,tester,1,system:masters\n")
        urls = {"listen_client_urls": store, "advertise_client_urls": store}
        peers = f"http://127.0.0.1:{free_port()}"
        self.start("etcd", data_dir=self.folder / "etcd", listen_peer_urls=peers, **urls)
        self.start(
            "kube-apiserver",
            etcd_servers=store,
            bind_address="127.0.0.1",
            secure_port=port,
            advertise_address="192.0.2.1",
            endpoint_reconciler_type="none",
            tls_cert_file=certificate,
            tls_private_key_file=key,
            token_auth_file=self.folder / "tokens",
            service_account_issuer="tester",
            service_account_key_file=certificate,
            service_account_signing_key_file=key,
            service_cluster_ip_range="192.0.2.0/24",
        )
        eventually(lambda: self.answers("/api/v1/namespaces/default"))

    def call(self, path, body=None):
        context = ssl.create_default_context(cafile=self.authority.certificate)
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        headers = {"Authorization": "Bearer token", "Content-Type": "application/yaml"}
        call = urllib.request.Request(self.url + path, body, headers)
        return json.load(urllib.request.urlopen(call, context=context))

    def answers(self, path):
        try:
            return self.call(path)
        except OSError:
            return None

    def install(self, name, values, example):
        flags = ["--kube-token=token", f"--kube-apiserver={self.url}"]
        flags += [f"--kube-ca-file={self.authority.certificate}"]
        result = helm("install", name, CHART, *flags, values=values, example=example)
        assert result.returncode == 0, result.stderr
