"""`--apply`: starting a job with kubectl, which has the user's cluster and login."""

import shlex
import shutil
import subprocess
import sys

from framework.cluster.manifests import LABEL, JobPlan, job_manifest, service_manifest, to_yaml
from framework.errors import RunFailure, UsageError


def start_job(plan: JobPlan) -> None:
    """After the checks that Kubernetes would not make, or would answer with a pod that stays pending."""
    if shutil.which("kubectl") is None:
        raise UsageError("kubectl is not on the PATH. Install it, or leave out --apply to print the manifests.")
    kubectl = ["kubectl", *([f"--namespace={plan.namespace}"] if plan.namespace else [])]
    selector = f"--selector={LABEL}={plan.name}"

    def ask(*words: str, manifest: str | None = None) -> str:
        answer = subprocess.run([*kubectl, *words], input=manifest, capture_output=True, encoding="utf-8", check=False)
        if answer.returncode:
            raise RunFailure(f"kubectl {words[0]} has failed: {answer.stderr.strip()}")
        return answer.stdout

    if ask("get", "job", plan.name, "--ignore-not-found"):  # `kubectl apply` would report success, and start nothing
        raise UsageError(
            f"There is a job {plan.name} already. Delete it, and submit again. If it is running, it saves first: "
            + shlex.join([*kubectl, "delete", "job", plan.name])
        )
    for kind, names in (("persistentvolumeclaim", plan.mounts.values()), ("secret", plan.secrets)):
        for name in names:  # many users may not read secrets, so a refusal proves nothing
            look = [*kubectl, "get", kind, name, "--ignore-not-found", "--output=name"]
            answer = subprocess.run(look, capture_output=True, check=False)
            if answer.returncode == 0 and not answer.stdout:
                raise UsageError(f"The namespace has no {kind} {name}. Create it, or correct the name or --namespace.")
    if ask("get", "pods", selector, "--output=name"):
        print("Waiting until the pods of the earlier job have saved and gone.", file=sys.stderr)
        ask("wait", "pods", selector, "--for=delete", f"--timeout={plan.grace + 60}s")
    job = to_yaml([job_manifest(plan)])
    ask("create", "--dry-run=server", "--filename=-", manifest=job)  # so that a refusal leaves no service behind
    ask("apply", "--filename=-", manifest=to_yaml([service_manifest(plan)]))
    ask("create", "--filename=-", manifest=job)
    first = f"{selector},batch.kubernetes.io/job-completion-index=0"
    print(f"Submitted job {plan.name}. To see its output: {shlex.join([*kubectl, 'logs', first, '--tail=-1', '-f'])}")
