"""What `samerun submit` decides and refuses before any cluster is asked."""

import pytest
import yaml

from framework.cli.main import build_parser, main
from tests.support.project import TOY

KUBERNETES = ["--to=kubernetes", "--image=lab/trainer:1"]
ON_VOLUME = [*KUBERNETES, "--volume=runs"]
MIRROR = "--set=checkpoint.mirror=s3://lab/run"


@pytest.fixture
def submit(project, capsys):
    def call(*flags):
        return main(["submit", "--config_file", str(project.config), *flags]), *capsys.readouterr()

    return call


def pod_of(manifests):
    _, job = yaml.safe_load_all(manifests)
    [container] = job["spec"]["template"]["spec"]["containers"]
    return job, container, vars(build_parser().parse_args(container["command"][1:]))


@pytest.mark.parametrize(
    ("flags", "folder"),
    [
        (["--volume=runs", "--volume=data"], "/mnt/runs/output/toy/group/run"),
        (["--volume=data", "--volume=home:/home/", "--workdir=/home/me"], "/home/me/output/toy/group/run"),
        (["--volume=home:/home", "--workdir=/home/me", "--out_dir=../runs/a"], "/home/runs/a"),
        ([MIRROR], "/samerun/output/toy/group/run"),
        ([MIRROR, "--out_dir=here"], "here"),
    ],
)
def test_the_runs_folder_outlasts_its_pods_unless_the_mirror_does(submit, flags, folder):
    status, out, err = submit(*KUBERNETES, *flags)
    _, container, asked = pod_of(out)
    assert (status, asked["out_dir"], asked["config_file"]) == (0, folder, "output/toy/group/run/run.py")
    assert ("/samerun" in [mount["mountPath"] for mount in container["volumeMounts"]]) == folder.startswith("/samerun")
    assert folder in err


@pytest.mark.slow
def test_a_mirror_in_the_config_counts_and_what_the_config_prints_is_no_part_of_the_manifests(project, submit):
    assert "or give the run a checkpoint.mirror" in submit(*KUBERNETES)[2]
    project.write_config(TOY + "print('loaded: [')\ntrainer_configs['checkpoint']['mirror'] = 's3://lab/run'")
    assert pod_of(submit(*KUBERNETES)[1])[2]["out_dir"].startswith("/samerun/")


def test_the_pods_get_every_flag_of_run_and_one_place_has_one_name(project, submit):
    project.write_config("import only_in_the_image")
    flags = ["--resume_from=/mnt/runs/-old", "--pause_at=2.5ep", "--accept_deviation", "--verbose", "--set=a=-1 b"]
    job, container, asked = pod_of(submit(*ON_VOLUME, *flags, "--gpus=8", "--nproc=4", "--trainer_mode=train")[1])
    expected = vars(
        build_parser().parse_args(["run", "--config_file=", *flags, "--trainer_mode=train", "--device=cuda"])
    )
    assert asked == expected | {key: asked[key] for key in ("config_file", "out_dir")}
    assert {"name": "PET_NPROC_PER_NODE", "value": "4"} in container["env"]
    names = [
        pod_of(submit(*ON_VOLUME, flag)[1])[0]["metadata"]["name"]
        for flag in ("--env=GOOGLE_APPLICATION_CREDENTIALS=/etc/x.json", "--out_dir=/mnt/runs/b")
    ]
    assert job["metadata"]["name"] == names[0] != names[1]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--to=kubernetes", "--volume=runs"], "Give --image"),
        (
            [*ON_VOLUME, "--out_dir=/mnt/runs/../a", "--set=checkpoint.mirror=null"],
            "Put --out_dir on one of the volumes",
        ),
        ([*KUBERNETES, "--set=checkpoint.mirror=file:///tmp/run"], "So would its mirror"),
        ([*KUBERNETES, "--set=checkpoint.mirror=memory://run"], "So would its mirror"),
        ([*ON_VOLUME, "--trainer_mode=eval"], "needs --eval_path"),
        ([*ON_VOLUME, "--gpus=1", "--gpu_type=Tesla T4"], "like Tesla-T4"),
        ([*KUBERNETES, MIRROR, "--trainer_mode=predict"], "would vanish with its pod"),
        ([*ON_VOLUME, "--volume=data:/mnt/runs"], "absolute path of its own"),
        ([*ON_VOLUME, "--volume=data:/data:ro"], "absolute path of its own"),
        ([*KUBERNETES, "--volume=/mnt/runs"], "--volume takes a name"),
        ([*ON_VOLUME, "--name=My_Run"], "--name takes a name"),
        ([*ON_VOLUME, "--workdir=app"], "absolute path"),
        ([*ON_VOLUME, "--mem=64"], "--mem cannot be '64'"),
        ([*ON_VOLUME, "--env=NOT_IN_THIS_SHELL"], "NAME=VALUE"),
        ([*ON_VOLUME, "--env=PET_NNODES=3"], "cannot set PET_NNODES"),
        ([*ON_VOLUME, "--gpus=1", "--nproc=2"], "two processes on one GPU"),
        ([*ON_VOLUME, "--device=cuda"], "needs a number of GPUs"),
        ([*ON_VOLUME, "--snapshot"], "Leave out --snapshot"),
        ([*ON_VOLUME, "--time=2h"], "--time is for --to slurm"),
        (["--image=lab/trainer"], "--image is for --to kubernetes"),
        (["--env=A=1"], "--env is for --to kubernetes or ray"),
    ],
)
def test_mistakes(submit, flags, words):
    status, out, err = submit(*flags)
    assert (status, out) == (2, "") and words in err


@pytest.mark.parametrize(
    "flag",
    [
        "--set=track.0.api_key=SECRET",
        "--set=checkpoint.mirror=s3://lab:SECRET@bucket/run",
        "--env=AWS_SECRET_ACCESS_KEY=SECRET",
        "--env=HF_TOKEN=SECRET",
        "--env=AZURE_STORAGE_KEY=SECRET",
        "--env=DATABASE=postgresql://lab:SECRET@db/runs",
        "--resume_from=s3://lab:SECRET@bucket/run",
        "--secret=HF_TOKEN=SECRET",
    ],
)
def test_a_secret_is_never_written(submit, flag):
    status, out, err = submit(*ON_VOLUME, flag.replace("=SECRET", "=hunter2x").replace(":SECRET", ":hunter2x"))
    assert (status, out) == (2, "") and "--secret" in err and "hunter2x" not in err


@pytest.mark.parametrize("flag", ["--env=HF_TOKEN=hunter2x", "--set=track.0.api_key=hunter2x"])
def test_rays_list_of_jobs_gets_no_secret(submit, flag):
    status, _, err = submit("--to=ray", flag)
    assert status == 2 and "--env NAME" in err and "hunter2x" not in err
