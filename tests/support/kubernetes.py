"""Kubernetes' real API server and Job controller, and a kubelet of our own that runs each pod as a process.

A pod has its own network, host name, mounts and process ids, and the command and the variables of its manifest.
"""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from tests.support.parts import closed_network, ip, need_programs, within
from tests.support.project import wait_for


class ControlPlane:
    def __init__(self, network, config):
        self.enter = [*within(network), "env", f"KUBECONFIG={config}", f"KUBECACHEDIR={config.parent}"]

    def kubectl(self, *words, stdin=None, check=True):
        answer = subprocess.run([*self.enter, "kubectl", *words], input=stdin, capture_output=True, text=True)
        assert not (check and answer.returncode), answer.stderr
        return answer

    def get(self, *words):
        return json.loads(self.kubectl("get", *words, "--output=json").stdout)

    def post(self, path, **content):
        self.kubectl("create", f"--raw={path}", "--filename=-", stdin=json.dumps(content))


@contextmanager
def control_plane():
    need_programs("etcd", "kube-apiserver", "kube-controller-manager", "kubectl", "openssl", "unshare")
    with ExitStack() as undo:
        home = Path(undo.enter_context(tempfile.TemporaryDirectory(prefix="kubernetes-")))
        plane = ControlPlane(undo.enter_context(closed_network()), home / "config")

        def serve(*command):
            with (home / f"{command[0]}.log").open("w") as log:
                server = subprocess.Popen([*plane.enter, *command], cwd=home, stdout=log, stderr=log)
            undo.callback(server.wait)
            undo.callback(server.kill)

        subprocess.run(["openssl", "genrsa", "-out", home / "key", "2048"], check=True, capture_output=True)
        (home / "tokens").write_text("made-up,admin,admin,system:masters\n")
        cluster = {"server": "https://127.0.0.1:6443", "insecure-skip-tls-verify": True}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": "made-up"}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (home / "config").write_text(json.dumps(config))
        serve("etcd", "--data-dir=data")
        serve(
            "kube-apiserver",
            *("--etcd-servers=http://127.0.0.1:2379", "--cert-dir=.", "--token-auth-file=tokens"),
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
            *("--service-account-issuer=test", "--service-account-key-file=key"),
            "--service-account-signing-key-file=key",
        )
        wait_for(
            lambda: time.sleep(0.5) or not plane.kubectl("get", "--raw=/readyz", check=False).returncode, "the API"
        )
        controllers = "--controllers=job,serviceaccount,garbagecollector"
        serve("kube-controller-manager", "--kubeconfig=config", controllers, "--leader-elect=false", "--secure-port=0")
        wait_for(lambda: time.sleep(0.3) or plane.get("serviceaccounts")["items"], "the controllers")
        yield plane


class Kubelet:
    """Runs the pods of one namespace, whenever `sync` is called. Each claim is a folder of `claims`."""

    def __init__(self, plane, namespace, project, undo):
        self._plane, self._namespace, self._project, self._undo = plane, namespace, project, undo
        self.claims, self.own_disk = project.root / "claims", project.root / "own disk"
        self.pods, self.statuses, self._told = {}, {}, set()  # by the pod's name
        self._switch, self._hosts, self._addresses = undo.enter_context(closed_network()), project.root / "hosts", {}
        self.own_disk.mkdir()
        ip(f"-n {self._switch} link add switch type bridge", f"-n {self._switch} link set switch up")

    def kubectl(self, *words, **options):
        return self._plane.kubectl(f"--namespace={self._namespace}", *words, **options)

    def get(self, *words):
        return self._plane.get(f"--namespace={self._namespace}", *words)

    def running(self):
        return [name for name in self.pods if name not in self.statuses]

    def evict(self, name):
        """As `kubectl drain` does."""
        self._post(name, "eviction", apiVersion="policy/v1", kind="Eviction")

    def until(self, condition, what):
        return wait_for(lambda: time.sleep(0.4) or self.sync() or condition(), what)

    def sync(self):
        for pod in self.get("pods")["items"]:
            name, is_deleted = pod["metadata"]["name"], "deletionTimestamp" in pod["metadata"]
            if name not in self.pods and not is_deleted:
                self._post(name, "binding", apiVersion="v1", kind="Binding", target={"name": "node"})
                self.pods[name] = self._start(pod)
                self._report(pod, "Running", {"running": {}})
            elif name in self.running() and (status := self.pods[name].process.poll()) is not None:
                self.statuses[name] = self.pods[name].wait().status
                self._report(pod, "Failed" if status else "Succeeded", {"terminated": {"exitCode": status}})
            elif name in self.running() and is_deleted and name not in self._told:
                self._told.add(name)
                psutil.Process(self.pods[name].pid).children()[0].send_signal(signal.SIGTERM)
            if is_deleted and name in self.statuses:
                self.kubectl("delete", "pod", name, "--force", "--wait=false", "--ignore-not-found")

    def _post(self, name, action, **content):
        path = f"/api/v1/namespaces/{self._namespace}/pods/{name}/{action}"
        self._plane.post(path, metadata={"name": name}, **content)

    def _report(self, pod, phase, state):
        status = {"phase": phase, "containerStatuses": [{"name": pod["spec"]["containers"][0]["name"], "state": state}]}
        self.kubectl(
            "patch", "pod", pod["metadata"]["name"], "--subresource=status", "-p", json.dumps({"status": status})
        )

    def _start(self, pod):
        spec, [container] = pod["spec"], pod["spec"]["containers"]
        env = {entry["name"]: _value(entry, pod["metadata"]) for entry in container["env"]}
        volumes = {volume["name"]: volume for volume in spec["volumes"]}
        steps = [["hostname", spec["hostname"]], ["mount", "--bind", self._hosts, "/etc/hosts"]]
        steps += [["mount", "-t", "tmpfs", "none", self.own_disk], ["cd", container["workingDir"]]]
        for mount in container["volumeMounts"]:
            if claim := volumes[mount["name"]].get("persistentVolumeClaim"):
                steps.append(["mount", "--bind", self.claims / claim["claimName"], mount["mountPath"]])
        script = " && ".join(shlex.join(map(str, step)) for step in steps) + ' && exec "$@"'
        own = ["unshare", "--uts", "--mount", "--pid", "--mount-proc", "--kill-child", "sh", "-c", script, "sh"]
        command = [_expanded(word, env) for word in container["command"]]
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        return self._project.spawn([*within(self._plug_in(pod)), *own, *command], env=env | {"PATH": path})

    def _plug_in(self, pod):
        """Each pod gets a new address. Its name in the job's domain resolves only if a headless Service selects it."""
        network, number, spec = self._undo.enter_context(closed_network()), len(self.pods) + 1, pod["spec"]
        ip(
            f"link add eth0 netns {network} type veth peer name port{number} netns {self._switch}",
            f"-n {self._switch} link set port{number} master switch up",
            f"-n {network} addr add 10.78.0.{number}/24 dev eth0",
            f"-n {network} link set eth0 up",
        )
        service = self.get("service", spec["subdomain"])["spec"]
        assert service["clusterIP"] == "None" and service["selector"].items() <= pod["metadata"]["labels"].items()
        self._addresses[f"{spec['hostname']}.{spec['subdomain']} {spec['hostname']}"] = f"10.78.0.{number}"
        lines = ["127.0.0.1 localhost", *(f"{address} {names}" for names, address in self._addresses.items())]
        self._hosts.write_text("\n".join([*lines, ""]))
        return network


def _value(entry, metadata):
    if "value" in entry:
        return _expanded(entry["value"], {})
    part, key = re.fullmatch(r"metadata\.(\w+)\['(.*)'\]", entry["valueFrom"]["fieldRef"]["fieldPath"]).groups()
    return metadata[part][key]


def _expanded(text, env):
    """$(NAME) is that variable if there is one, and $$ is $."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda match: env.get(match[1], match[0]) if match[1] else "$", text)
