"""Every secret here is made up."""

import ast
import inspect
import random
import re
import string
import uuid
from pathlib import Path

import pytest
import torch

from framework.config import secrets
from framework.config.earlier_hash import earlier_params_hash
from framework.config.identity import changed_deciding_keys, params_hash
from framework.config.overrides import show_override
from framework.config.plain import for_the_record, masked_alike, to_plain
from framework.config.secrets import MASK, masked, masked_output, masked_source
from framework.run_folder.json_files import write_json
from framework.source.edits import _does_the_same
from framework.source.snapshot import take_snapshot

RANDOM = "9fK2xQ7LmZ4pT8vB" + "3nR6wY1c"

NAMES = """
    password passwd passphrase pwd pass Password PGPASSWORD MYSQL_PWD db_pass DB_PASS dbPass dbpass db-password
    db_pw smtp_pass redis_password admin_pass user_pass password2 ssh_passphrase secret client_secret clientSecret
    SECRET_KEY secret_key aws_secret_access_key AWS_ACCESS_KEY_ID aws_session_token access_key accessKey private_key
    api_key apikey apiKey APIKey X-API-Key OPENAI_API_KEY openai_key OPENAI_KEY anthropic_key wandb_key KAGGLE_KEY
    account_key AccountKey azure_key license_key encryption_key master_key Ocp-Apim-Subscription-Key token hf_token
    HF_TOKEN HUGGING_FACE_HUB_TOKEN hub_token use_auth_token access_token accessToken refresh_token sas_token
    api_token GITHUB_TOKEN github_pat NEPTUNE_API_TOKEN MLFLOW_TRACKING_PASSWORD credentials creds Authorization
    jwt s3_key Cookie slack_webhook webhook_url data.source.db_pass
"""
SECRET_TEXTS = [
    "postgresql://me:{}@db/runs",
    "postgresql+psycopg://me:12/{}@db/runs",
    "redis://:{}@db:6379",
    "redis://me:it's#{}?@db",
    "https://me:{}@host/data.tar",
    "https://{}@host/repository.git",
    "https://host/d.tar?sv=2024&se=2030-01-01&sig={}",
    "https://host/d.tar?X-Amz-Credential=id&X-Amz-Signature={}&X-Amz-Expires=60",
    "https://host/d.tar?Expires=1&Signature={}",
    "https://host/v1?page=2&api_key={}",
    "https://host/v1?access_token={}",
    "Server=x;Uid=me;Pwd={};",
    "AccountName=a;AccountKey={}==;EndpointSuffix=host",
    "Endpoint=sb://host/;SharedAccessKey={}",
    "host=db user=me password='{} b'",
    "PGPASSWORD={} psql",
    "download --password {} --fast",
    "download --api-key={}",
    "Bearer {}",
    "Authorization: Basic {}",
    '{{"user": "me", "password": "{}"}}',
    "Client(api_key='{}', retries=3)",
    "https://hooks.slack.com/services/T0/B0/{}",
    "-----BEGIN PRIVATE KEY-----\n{}\n-----END PRIVATE KEY-----",
    *(
        f"{prefix}{{}}{RANDOM}"
        for prefix in ("hf_", "ghp_", "sk-", "sk-proj-", "sk-ant-api03-", "glpat-", "xoxb-", "AIza")
    ),
    "eyJhbGciOiJub25lIn0.eyJzdWIiOiJtZSJ9.{}",
]
SETTINGS = {
    **dict.fromkeys(("pool_token", "summary_token", "query_token", "readout_token", "class_token"), "cls"),
    **{"pad_token": "PAD", "eos_token": "<|endoftext|>", "user_token": "USER:", "bot_token": "Assistant"},
    **{"placeholder_token": "sks", "new_token": "[CAT]", "token": "<s>", "initializer_token": "toy", "cls_token": True},
    **{"key": "model", "label_key": "fine_label", "image_key": "observation.images.top", "sort_key": "length"},
    **{
        "client_key": "client_id",
        "batch_key": "SampleID",
        "feature_key": "resnet50_v2_layer4_conv1",
        "prng_key": 123456,
    },
    **{"state_key": "Llama3ForCausalLM", "cache_key": "imagenet-1k-224px-v2", "obs_key": "X_pca", "keys": ["a", "b"]},
    **{"forward_pass": "fp16-mixed", "low_pass": 4000, "second_pass": "beam4", "render_pass": "depth", "passes": 2},
    **{"s3_key": "data/train_a.csv", "gcs_key": "data/train/", "model_key": "a" + "1b2c3" * 7},
    **{"export_key": "exports/123e4567-e89b-12d3-a456-426614174000.parquet", "r2_key": "val.jsonl"},
    **{"bypass": "layer1", "compass": "north", "pass_at_k": 10, "pwd": "/home/me", "secret_size": 100, "secret": 32},
    **{"max_tokens": 4096, "tokenizer": "gpt2", "pad_token_id": 50256, "author": "me", "auth": "none", "sig": 0.5},
    **{"signature": "serving_default", "password_file": "pw.txt", "use_auth_token": True, "api_key": None, "pw": 0.5},
    **{"revision": "a" + "1b2c3" * 7, "run_id": "123e4567-e89b-12d3-a456-426614174000", "md5": "0a1b2c3d" * 4},
    **{"model": "hf_hub:timm/resnet50.a1_in1k", "folder": "hf_Llama3_finetuned_2024_checkpoint", "task": "sk-learn-1"},
    **{"a": "hf://datasets/org/set@main/a.csv", "b": "http://hub:80/model@main", "c": "http://hub:80?mail=me@host"},
    **{"d": "abfs://data@account/x", "e": "s3://bucket/key=train/part=1", "f": "https://host/x?key=name&st=2"},
    **{
        "g": "Pool(pool_token='cls', key='x')",
        "h": "The Bearer of bad news",
        "i": "Basic training",
        "j": "git@host:a/b",
    },
}


@pytest.fixture(autouse=True)
def _no_earlier_secrets(monkeypatch):
    monkeypatch.setattr(secrets, "_of_configs", set())


@pytest.mark.parametrize("name", NAMES.split())
def test_a_secret_is_known_by_its_name(name):
    assert for_the_record({"a": [{name: "tulip"}]}) == {"a": [{name: MASK}]}
    assert show_override(f"a.{name}=tulip") == f"a.{name}={MASK}"
    assert "tulip" not in masked_source(f"settings = {{{name!r}: 'tulip'}}")


@pytest.mark.parametrize("form", SECRET_TEXTS)
def test_a_secret_is_known_by_its_form(form):
    text = form.format("tulip77")
    source = masked_source(f"text = {text!r}")
    assert "tulip" not in f"{masked(text)} {masked_output(f'Cannot open {text}')} {ast.literal_eval(source[7:])}"
    assert masked(masked(text)) == masked(text) == masked(form.format("daisy88"))


def test_a_generated_key_is_masked_under_a_name_that_could_be_a_setting():
    draw = random.Random(0)
    alphabets = (string.hexdigits[:16], string.ascii_letters + string.digits, string.ascii_lowercase + string.digits)
    keys = [
        "".join(draw.choices(alphabet, k=length)) for alphabet in alphabets for length in (32, 40) for _ in range(100)
    ]
    keys += [str(uuid.UUID(int=draw.getrandbits(128))) for _ in range(100)]
    missed = [key for key in keys for name in ("service_key", "lab_token") if masked(key, name) != MASK]
    assert missed == []


def test_secrets_that_are_known_by_their_company():
    config = {"s3": {"key": "tulip", "secret": "tulip"}, "auth": ("me", "tulip"), "argv": ["--password", "tulip"]}
    assert "tulip" not in str(for_the_record(config)) + masked_source("get(url, auth=('me', 'tulip'))")


@pytest.mark.parametrize(
    "source",
    [
        "USER, PASSWORD = 'é', 'tulip'",
        "TOKEN = os.getenv('X') or 'tulip'",
        "db_password = 'daisy' if live else 'tulip'",
        "connect(pwd=given or 'tulip')",
        "settings = {'api_key': os.getenv('X') or 'tulip'}",
    ],
)
def test_a_secret_in_code_need_not_stand_right_behind_its_name(source):
    assert "tulip" not in masked_source(source) and ("'X'" in source) == ("'X'" in masked_source(source))
    assert ast.parse(masked_source(source)) and masked_source(masked_source(source)) == masked_source(source)


def test_a_password_of_digits_and_one_that_is_escaped_for_a_form_are_masked_in_output():
    for_the_record({"password": 918273645, "pwd": "two words/77"})
    assert masked_output("Using 918273645 and two+words%2F77") == f"Using {MASK} and {MASK}"


def test_real_settings_stay():
    assert for_the_record(SETTINGS) == SETTINGS
    assert masked_source(source := f"settings = {SETTINGS!r}") == source


def library_settings():
    """The parameters of torch's optimizers and layers, with their defaults."""
    for module in (torch.optim, torch.optim.lr_scheduler, torch.nn):
        for kind in filter(inspect.isclass, vars(module).values()):
            yield from ((p.name, p.default) for p in inspect.signature(kind.__init__).parameters.values())


def test_no_setting_of_torch_is_masked():
    settings = [(name, value) for name, default in library_settings() for value in (to_plain(default), "mean", 4096)]
    assert len(settings) > 1000 and [pair for pair in settings if masked(pair[1], pair[0]) != pair[1]] == []


@pytest.mark.slow
def test_no_setting_of_transformers_or_peft_is_masked():
    """Their sources are read, because importing every model would take minutes."""
    roots = [Path(pytest.importorskip(name).__file__).parent for name in ("transformers", "peft")]
    patterns = (
        "models/*/configuration_*.py",
        "models/*/tokenization_*.py",
        "generation/config*.py",
        "tuners/*/config.py",
    )
    texts = [file.read_text() for root in roots for pattern in patterns for file in root.glob(pattern)]
    assignment = re.compile(
        r"^ +(\w+)(?:: [^=\n]+ = |=)(\"[^\"\\\n]*\"|[1-9]\d*|None|True|False|field\(),?$", re.MULTILINE
    )
    found = {pair for text in texts for pair in assignment.findall(text)}
    settings = [(name, value) for name, text in found for value in (text.strip('"'), "mean", 4096)]
    assert len({name for name, _ in settings}) > 1000  # the oldest transformers that we support has about 1,300
    assert {name for name, value in settings if masked(value, name) != value} <= {"token"}  # the Hub's credential


def test_a_secret_of_the_environment_or_the_config_is_masked_wherever_it_appears(monkeypatch):
    monkeypatch.setenv("PGPASSWORD", "tulip/77 x")
    monkeypatch.setenv("DATABASE_URL", "postgresql://me:daisy-88@db/x")
    monkeypatch.setenv("A", "FAKE_of_a_service")
    config = {
        "db_pass": "lily-1234",
        "lab_key": "FAKE_of_a_service",
        "login": ["tulip%2F77%20x", "daisy-88", "-p lily-1234"],
    }
    assert for_the_record(config) == {"db_pass": MASK, "lab_key": MASK, "login": [MASK, MASK, f"-p {MASK}"]}
    assert masked_output("KeyError: 'lily-1234' or tulip/77 x") == f"KeyError: '{MASK}' or {MASK}"


def test_a_password_that_is_a_word_hides_no_setting(monkeypatch):
    monkeypatch.setenv("POSTGRES_PASSWORD", "postgres")
    monkeypatch.setenv("LABEL_KEY", "fine_label")
    config = {"source": "postgres", "label_key": "fine_label", "bucket": "lab-data-2024"}
    credentials = {"credentials": {"bucket": "lab-data-2024"}}
    assert for_the_record(config | credentials) == config | {"credentials": MASK}
    assert masked_output("postgresql refuses postgres") == f"postgresql refuses {MASK}"


def digest(config):
    return params_hash(for_the_record(config))


def test_a_setting_counts_for_the_hash_and_a_new_credential_does_not():
    def config(pool="cls", password="tulip", expires=2030, shard=True):
        url = f"https://host/d.tar?se={expires}-01-01&sig={password}"
        return {"model": {"pool_token": pool}, "db_pass": password, "url": url, "distributed": {"shard": shard}}

    assert (
        digest(config())
        == digest(config(password="daisy", expires=2031))
        == digest(config(shard={"param_dtype": None}))
    )
    assert len({digest(config()), digest(config(pool="mean")), digest(config(shard={"param_dtype": "bf16"}))}) == 3


def test_a_config_can_say_that_a_key_is_no_secret():
    one, other = (
        {"mark": {"secret": text}, "params_hash": {"unmask": "mark.secret"}} for text in ("owner-01", "owner-02")
    )
    assert for_the_record(one) == one and digest(one) != digest(other)
    assert masked_output("The mark is owner-01") == "The mark is owner-01"


def test_what_an_earlier_release_masked_otherwise_is_no_change():
    stored = {"model": {"pool_token": MASK, "head": f"Head(pool_token='{MASK}', width=2)"}, "db_pass": "tulip", "lr": 1}
    now = {"model": {"pool_token": "cls", "head": "Head(pool_token='cls', width=2)"}, "db_pass": MASK, "lr": 1}
    assert changed_deciding_keys(masked_alike(stored, now), now) == []
    now["model"]["head"] = "Head(pool_token='cls', width=3)"
    assert changed_deciding_keys(masked_alike(stored, now), now) == ["model.head"]
    copy = b'POOL_TOKEN = "***"\nDB_PASS = "tulip"\nWIDTH = 2'
    assert _does_the_same(copy, b'POOL_TOKEN = "cls"\nDB_PASS = "daisy"\nWIDTH = 2')
    assert not _does_the_same(copy, b'POOL_TOKEN = "cls"\nDB_PASS = "daisy"\nWIDTH = 2.0')
    assert not _does_the_same(b'POOL_TOKEN = "cls"', b'POOL_TOKEN = "mean"')


def test_the_hash_that_an_earlier_release_stored_can_be_computed():
    config = {"pool_token": "cls", "db_pass": "tulip", "url": "redis://me:a@db?token=b"}
    config["distributed"] = {"shard": {"param_dtype": "bf16"}}
    assert earlier_params_hash(config) == "b40b316ad8dc" != digest(config)


def test_only_the_files_that_hold_a_secret_are_private(tmp_path):
    for name, text in {"plain.py": "RATE = 0.1", "private.py": "DB_PASS = 'tulip'"}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o644)
    copy = take_snapshot(tmp_path, tmp_path / "plain.py", tmp_path / ".snapshots")
    assert [(copy / name).stat().st_mode & 0o777 for name in ("plain.py", "private.py")] == [0o644, 0o600]
    (tmp_path / "usual").touch()
    for override, mode in (("lr=1", (tmp_path / "usual").stat().st_mode & 0o777), ("db_pass=tulip", 0o600)):
        write_json(tmp_path / "run.json", {"overrides": [override]})
        assert (tmp_path / "run.json").stat().st_mode & 0o777 == mode
