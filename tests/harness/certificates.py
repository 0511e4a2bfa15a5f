"""Throwaway authorities and certificates, made with the openssl program."""

import subprocess


class Authority:
    def __init__(self, folder):
        folder.mkdir(parents=True)
        self.folder = folder
        self.certificate, self.key = self._make("authority", "/CN=authority")

    def _make(self, name, subject, *options):
        files = self.folder / f"{name}.crt", self.folder / f"{name}.key"
        command = ["openssl", "req", "-x509", "-newkey", "ec", "-nodes", "-days", "2"]
        command += ["-pkeyopt", "ec_paramgen_curve:P-256", "-subj", subject]
        command += ["-out", files[0], "-keyout", files[1], *options]
        subprocess.run(command, check=True, capture_output=True)
        return files

    def issue(self, host):
        """The files of a certificate for `host` and for loopback, and of its key."""
        options = ["-CA", self.certificate, "-CAkey", self.key]
        options += ["-addext", f"subjectAltName=DNS:{host},IP:127.0.0.1"]
        return self._make(host, f"/CN={host}", *options, "-addext", "basicConstraints=CA:FALSE")

    def cluster_flags(self, host="tandem", trusting=None):
        certificate, key = self.issue(host)
        trusted = (trusting or self).certificate
        return ["--cluster-cert", certificate, "--cluster-key", key, "--cluster-ca", trusted]
