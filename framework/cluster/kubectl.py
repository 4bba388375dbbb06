"""`--apply`: starting a job with kubectl, which has the user's cluster and login."""

import json
import shlex
import shutil
import subprocess
import sys

from framework.cluster.manifests import LABEL, PLACE_LABEL, JobPlan, Manifest, job_manifest, service_manifest, to_yaml
from framework.errors import RunFailure, UsageError


class _Kubectl:
    def __init__(self, namespace: str | None) -> None:
        if shutil.which("kubectl") is None:
            raise UsageError("kubectl is not on the PATH. Install it, or leave out --apply to print the manifests.")
        self._command = ["kubectl", *([f"--namespace={namespace}"] if namespace else [])]

    def run(self, *words: str, manifest: Manifest | None = None) -> str:
        command, text = [*self._command, *words], manifest and to_yaml([manifest])
        answer = subprocess.run(command, input=text or "", capture_output=True, encoding="utf-8", check=False)
        if answer.returncode:
            raise RunFailure(f"kubectl {words[0]} has failed: {answer.stderr.strip()}")
        return answer.stdout

    def find(self, kind: str, selector: str) -> list[Manifest]:
        return list(json.loads(self.run("get", kind, selector, "--output=json"))["items"])

    def lacks(self, kind: str, name: str) -> bool:
        """False if the user may not look, as many may not at secrets."""
        try:
            return not self.run("get", kind, name, "--ignore-not-found", "--output=name")
        except RunFailure:
            return False

    def text(self, *words: str) -> str:
        return shlex.join([*self._command, *words])


def start_job(plan: JobPlan) -> None:
    kubectl, selector = _Kubectl(plan.namespace), f"--selector={LABEL}={plan.name}"
    _check(plan, kubectl)
    if kubectl.find("pods", selector):
        print("Waiting until the pods of the earlier job have saved and gone.", file=sys.stderr)
        kubectl.run("wait", "pods", selector, "--for=delete", f"--timeout={plan.grace + 60}s")
    # First as a trial, so that a refusal leaves no service behind.
    kubectl.run("create", "--dry-run=server", "--filename=-", manifest=job_manifest(plan))
    kubectl.run("apply", "--filename=-", manifest=service_manifest(plan))
    kubectl.run("create", "--filename=-", manifest=job_manifest(plan))
    logs = kubectl.text("logs", f"{selector},batch.kubernetes.io/job-completion-index=0", "--tail=-1", "-f")
    print(f"Submitted job {plan.name}. To see its output: {logs}")


def _check(plan: JobPlan, kubectl: _Kubectl) -> None:
    """For what Kubernetes would accept, and then start nothing, or do harm."""
    by_name = f"--field-selector=metadata.name={plan.name}"
    if kubectl.find("jobs", by_name):
        raise UsageError(
            f"There is a job {plan.name} already. For another run beside it, give an --out_dir or a mirror of its own, "
            "and another --name if you gave one. Or delete that job, which saves first, and submit again: "
            + kubectl.text("delete", "job", plan.name)
        )
    for job in kubectl.find("jobs", f"--selector={PLACE_LABEL}={plan.place}"):
        if not any(one["type"] in ("Complete", "Failed") for one in job["status"].get("conditions", ())):
            raise UsageError(
                f"The job {job['metadata']['name']} keeps its run in the same place, {plan.folder}. Give this one an "
                "--out_dir or a mirror of its own, or wait until that job has ended."
            )
    if any(LABEL not in service["metadata"].get("labels", {}) for service in kubectl.find("services", by_name)):
        raise UsageError(f"The namespace has a service {plan.name}, which is not Samerun's. Give another --name.")
    named = [("persistentvolumeclaim", claim) for claim in plan.mounts.values()]
    named += [*(("secret", secret) for secret in plan.secrets), ("serviceaccount", plan.service_account or "")]
    for kind, name in named:
        if name and kubectl.lacks(kind, name):
            raise UsageError(f"The namespace has no {kind} {name}. Create it, or correct the name or --namespace.")
