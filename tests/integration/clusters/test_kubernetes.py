"""`submit --to kubernetes` against a real API server and Job controller, with processes for pods."""

import json
import shlex
import sys
import uuid
from contextlib import ExitStack

import pytest

from tests.support import files, toy
from tests.support.held import BITWISE, hold_steps
from tests.support.kubernetes import Kubelet, control_plane
from tests.support.project import TOY, sets

pytestmark = pytest.mark.slow

CLAIM = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}


@pytest.fixture(scope="module")
def plane():
    with control_plane() as made:
        yield made


@pytest.fixture
def kubelet(plane, project):
    namespace = f"lab-{uuid.uuid4().hex[:6]}"
    plane.kubectl("create", "namespace", namespace)
    claim = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "runs"}, "spec": CLAIM}
    with ExitStack() as undo:
        made = Kubelet(plane, namespace, project, undo)
        made.kubectl("create", "--filename=-", stdin=json.dumps(claim))
        (made.claims / "runs").mkdir(parents=True), (project.root / "mnt").mkdir()
        place = [f"--namespace={namespace}", f"--workdir={project.root}", f"--volume=runs:{project.root}/mnt"]
        before = [*plane.enter, sys.executable, "-m", "samerun", "submit", "--to=kubernetes", "--image=lab/x:1", *place]
        made.submit = lambda *flags, status=0: project.run(*flags, before=before, status=status)
        yield made


def ending(kubelet):
    """The job's, once the controller has decided it."""

    def conditions():
        status = kubelet.get("job", "train")["status"]
        return [one for one in status.get("conditions", []) if one["type"] in ("Complete", "Failed")]

    return kubelet.until(conditions, "the job to end")[0]


def test_the_api_server_accepts_every_flag_and_reads_text_as_text(kubelet, project):
    project.write_config(TOY, name="1e3 Ü$(HOME)_" + "long" * 30)
    texts = ["y", "1e3", "0o7", "a: [b", "$(HOME) $$ #", "line\n---\nkind: Pod", "é\u2028😀"]
    flags = ["--nodes=12", "--gpus=8", "--gpu_type=NVIDIA-H100", "--cpus=4", "--mem=1.5T", "--shm=16g", "--grace=300"]
    flags += ["--secret=s3", "--secret=hub.tokens", "--volume=data", "--volume=data:/again", "--service_account=n"]
    flags += [f"--env=V{number}={text}" for number, text in enumerate(texts)] + [f"--set=note={texts[4]}"]
    manifests = kubelet.submit(*flags, "--retries=0").out
    create = ["create", "--dry-run=server", "--validate=strict", "--filename=-", "--output=jsonpath={@}{'\\n'}"]
    answer = kubelet.kubectl(*create, stdin=manifests)
    service, job = map(json.loads, answer.stdout.split("\n")[:2])
    [container] = (pod := job["spec"]["template"]["spec"])["containers"]
    assert not answer.stderr and service["metadata"]["name"] == pod["subdomain"]
    assert [entry["value"] for entry in container["env"] if entry["name"][0] == "V"] == [
        text.replace("$", "$$") for text in texts
    ]
    assert container["resources"] == {
        "limits": {"memory": "1536Gi", "nvidia.com/gpu": "8"},
        "requests": {"cpu": "32", "memory": "1536Gi"},
    }
    assert {"name": "shared-memory", "emptyDir": {"medium": "Memory", "sizeLimit": "16Gi"}} in pod["volumes"]
    assert (pod["terminationGracePeriodSeconds"], pod["nodeSelector"]) == (
        300,
        {"nvidia.com/gpu.product": "NVIDIA-H100"},
    )


@pytest.mark.parametrize("kept_by", ["volume", "mirror"])
def test_evicted_pods_come_back_also_as_another_number_and_keep_the_bits(plane, kubelet, project, kept_by):
    toy.train(project.root / "unbroken", **BITWISE)
    hold, volume = hold_steps(project, name="run$(HOME)"), kubelet.claims / "runs"
    flags = ["--apply", "--name=train", "--retries=0", *sets(**BITWISE)]  # so an eviction that counts ends the job
    if kept_by == "mirror":
        flags += [f"--out_dir={kubelet.own_disk}/run", f"--set=checkpoint.mirror=file://{project.root}/mnt/mirror"]

    def output_of_first_pod():
        return "".join(part for name in kubelet.running() if "train-0-" in name for part in kubelet.pods[name].read())

    def as_printed(message):
        return plane.kubectl(*shlex.split(message.rpartition(": kubectl")[2]), check=False)

    def trains():
        kubelet.until(lambda: "val/loss" in output_of_first_pod(), "an evaluation")

    def have_saved_and_left(pods):
        kubelet.until(lambda: set(pods) <= kubelet.statuses.keys(), "the pods to end")
        assert [kubelet.statuses[name] for name in pods] == [143] * len(pods), [kubelet.pods[n].err for n in pods]
        assert "Stopped by SIGTERM" in "".join(kubelet.pods[name].out + kubelet.pods[name].err for name in pods)

    logs = kubelet.submit(*flags, "--nodes=2", "--trainer_mode=train").out
    trains()
    # Only a real kubelet serves logs, so this gets as far as asking one for those of pod 0.
    assert '"node" not found' in (said := as_printed(logs).stderr), said
    kubelet.evict((pods := sorted(kubelet.running()))[1])
    have_saved_and_left(pods)
    if kept_by == "volume":  # the controller makes them again, and they resume although told to start afresh
        trains()
        assert "has been restarted" in output_of_first_pod()
    pods = kubelet.running()
    assert "deleted" in as_printed(kubelet.submit(*flags, status=2).err).stdout
    if pods:
        have_saved_and_left(pods)
    hold.unlink()
    kubelet.until(lambda: not kubelet.get("pods")["items"], "the pods to go")
    kubelet.submit(*flags, *(["--nodes=3"] if kept_by == "volume" else ["--nproc=1"]))
    assert ending(kubelet)["type"] == "Complete"

    folder = volume / project.folder.relative_to(project.root)
    if kept_by == "mirror":
        folder = project.root / "fetched"
        fetch = [
            f"--out_dir={folder}",
            f"--set=checkpoint.mirror=file://{volume}/mirror",
            "--trainer_mode=train_resume",
        ]
        assert project.call(*fetch, *sets(**BITWISE))[0] == 0
    launches = json.loads((folder / "run.json").read_text())["launches"]
    assert [one["processes"] for one in launches][:3] == ([2, 2, 3] if kept_by == "volume" else [2, 1, 1])
    files.assert_same_run(folder, project.root / "unbroken")


def test_a_mistake_ends_the_job_at_once_and_every_pod_names_it(kubelet, project):
    assert "no secret s3" in kubelet.submit("--apply", "--secret=s3", status=2).err
    assert "no serviceaccount lab" in kubelet.submit("--apply", "--service_account=lab", status=2).err
    kubelet.kubectl("create", "service", "clusterip", "web", "--clusterip=None")
    assert "which is not Samerun's" in kubelet.submit("--apply", "--name=web", status=2).err
    kubelet.submit("--apply", "--name=train", "--nodes=2", "--set=optim.name=Adamm")
    assert "The job train keeps its run in the same place" in kubelet.submit("--apply", "--name=other", status=2).err
    assert ending(kubelet)["reason"] == "PodFailurePolicy"
    assert list(kubelet.statuses.values()) == [2, 2]
    assert all("Adamm" in pod.err for pod in kubelet.pods.values())
    kubelet.submit("--apply", "--name=other")
