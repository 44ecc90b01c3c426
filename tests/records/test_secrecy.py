"""Secrets are found in their usual spellings, and ordinary machine learning code and configs raise no alarm."""

import hashlib
import json
import subprocess
import time
from pathlib import Path

import pytest

import scaffold
from scaffold.base import secrecy
from scaffold.base.secrecy import holds_secret, masked, masked_arguments, masked_by_format, masked_value
from scaffold.records import code

# The secrets are put in at run time, because a run records the diff of this file too.
KEY = hashlib.sha1(b"made up").hexdigest()
OTHER_KEY = hashlib.sha1(b"also made up").hexdigest()
WORD = "sword" + "fish"


def filled(value):
    """Return a string, or a list or dict of strings, with the made-up secrets in the places of $K and $W."""
    return json.loads(json.dumps(value).replace("$K", KEY).replace("$W", WORD))


def notebook(source):
    return json.dumps({"cells": [{"cell_type": "code", "source": source.splitlines(keepends=True)}]}, indent=1)


LEAKS = [
    ("a.py", 'os.environ["WANDB_API_KEY"] = "$K"'),
    ("a.py", "os.environ['HF_TOKEN']='$K'"),
    ("a.py", 'os.environ["WANDB_API_KEY"] = (\n    "$K"\n)'),
    ("a.py", 'os.environ.setdefault("AWS_SECRET_ACCESS_KEY", "$K")'),
    ("a.py", 'os.environ.update({"COMET_API_KEY": "$K"})'),
    ("a.py", 'os.putenv("NEPTUNE_API_TOKEN", "$K")'),
    ("a.py", 'key = os.getenv("WANDB_API_KEY", "$K")'),
    ("a.py", 'key = os.getenv("WANDB_API_KEY", default="$K")'),
    ("a.py", 'key = os.getenv("WANDB_API_KEY") or "$K"'),
    ("a.py", 'word = os.environ.get(\n    "DB_PASSWORD",\n    "$W",\n)'),
    ("a.py", 'api_key = os.environ.get("MINE", "$K")'),
    ("a.py", 'api_key: str = "$K"'),
    ("a.py", 'def connect(host, password: Optional[str] = "$W"): pass'),
    ("a.py", 'api_key: SecretStr | None = SecretStr("$K")'),
    ("a.py", 'OPENAI_KEY = """$K"""'),
    ("a.py", 'client(token=token,api_key="$K")'),
    ("a.py", 'wandb.login(key="$K")'),
    ("a.py", 'wandb.login(\n    relogin=True,\n    key="$K",\n)'),
    ("a.py", 'login(token="$K")'),
    ("a.py", 'huggingface_hub.login("$K")'),
    ("a.py", 'parser.add_argument("--wandb-key", type=str, default="$K")'),
    ("a.py", 'subprocess.run(["tool", "--token", "$K"])'),
    ("a.py", 'os.system("export WANDB_API_KEY=$K")'),
    ("a.py", 'headers = {"Authorization": "Bearer $K"}'),
    ("a.py", "# old api_key: $K"),
    ("a.py", 'URL = "postgres://me:$W@db/x"'),
    ("a.py", 'URL = "https://host/data.tar?X-Amz-Signature=$K&a=1"'),
    ("a.py", 'use("sk-proj-$K")'),
    ("a.py", 'use("hf_$K")'),
    ("a.sh", "export WANDB_API_KEY=${WANDB_API_KEY:-$K}"),
    ("a.sh", 'export WANDB_API_KEY="${MINE:-$K}"'),
    ("a.sh", ': "${HF_TOKEN:=$K}"'),
    ("a.sh", "PGPASSWORD=$W python train.py"),
    ("a.sh", "wandb login --relogin $K"),
    ("a.sh", "hf auth login --token $K"),
    ("a.sh", "export AWS_SECRET_ACCESS_KEY=/$K"),
    ("a.sbatch", "#SBATCH --export=ALL,WANDB_API_KEY=$K"),
    ("Dockerfile", "ENV WANDB_API_KEY=$K"),
    ("Dockerfile.gpu", "ENV DB_PASSWORD $W"),
    ("Makefile", "WANDB_API_KEY ?= $K"),
    ("a.yaml", "env:\n  - name: WANDB_API_KEY\n    value: $K"),
    ("a.yaml", 'env: [{name: DB_PASSWORD, value: "$W"}]'),
    ("a.yaml", "api_key: ${oc.env:MINE,$K}"),
    ("a.yaml", "note: ${oc.env:DB_PASSWORD,$W}"),
    ("a.yaml", "api_key: >-\n  $K"),
    ("a.yaml", "password: $W  # of the database"),
    ("a.json", '{"apiKey": "$K"}'),
    ("a.json", '{\n "name": "HF_TOKEN",\n "value": "$K"\n}'),
    ("a.toml", '[wandb]\napi-key = "$K"'),
    ("a.cfg", "[db]\npassword = $W"),
    ("a.h", '#define API_KEY "$K"'),
    ("a.ipynb", notebook("%env WANDB_API_KEY=$K\nimport wandb")),
    ("a.ipynb", notebook("%env WANDB_API_KEY $K")),
    ("a.ipynb", notebook("!wandb login $K\n")),
    ("a.ipynb", notebook('os.environ["WANDB_API_KEY"] = "$K"\n')),
    ("a.ipynb", notebook('os.environ.setdefault(\n    "WANDB_API_KEY",\n    "$K",\n)')),
]
ORDINARY = [
    ("a.py", 'pad_token = "<pad>"\neos_token = "<|endoftext|>"\nmask_token: str = "[MASK]"'),
    ("a.py", 'token = "reserved_special_token_250"'),
    ("a.py", 'sample_token = "$K"'),
    ("a.py", 'login(token=os.environ["HF_TOKEN"])\nname = "resnet50"'),
    ("a.py", 'key = "input_ids"\nbatch.get(key, "attention_mask")'),
    ("a.py", 'cache_key = "$K"\nrevision = "$K"'),
    ("a.py", 'os.environ["WANDB_API_KEY"] = args.wandb_api_key'),
    ("a.py", 'os.environ["TOKENIZERS_PARALLELISM"] = "false"'),
    ("a.py", 'os.getenv("HF_TOKEN", "")\nos.getenv("HF_TOKEN", None)'),
    ("a.py", 'for name in ("WANDB_API_KEY", "WANDB_PROJECT", "password", "username"): pass'),
    ("a.py", 'def connect(api_key: str, model="resnet50"): pass'),
    ("a.py", 'parser.add_argument("--api-key", help="From the settings page")\nadd("--name", default="baseline")'),
    ("a.py", 'word = getpass("Password: "), input("Username: ")'),
    ("a.py", 'print("api_key:", shown, "password=" + word + "suffix")'),
    ("a.py", 'url = f"https://{user}:{word}@host/?token={token}"'),
    ("a.py", 'api_key = "YOUR_API_KEY"\npassword = "changeme"\nhf_token = "hf_' + "X" * 34 + '"'),
    ("a.py", 'client = OpenAI(api_key="not-needed")\nwandb.login(key="<key>")'),
    ("a.py", '__all__ = ["PrefillToken", "TextGenerationOutputToken"]\nexample = {"api_key": "sk-xxx"}'),
    ("a.py", 'API_KEY = "WANDB_API_KEY"'),
    ("a.py", "token = encoder2decoder_projection\nnext_token = logits.argmax(-1)"),
    ("a.py", 'os.environ["GOOGLE_APPLICATION_CREDENTIALS"] = "/keys/project-$K.json"'),
    ("a.sh", 'export HF_TOKEN="$(cat ~/.token)"\nexport WANDB_API_KEY=${WANDB_API_KEY:-}'),
    ("a.sh", ': "${WANDB_API_KEY:?missing}"\nwandb login "$MINE"'),
    ("a.sh", "apptainer pull docker://ubuntu:22.04@sha256:$K"),
    ("Dockerfile", "ARG HF_TOKEN\nENV HF_TOKEN=$HF_TOKEN\nRUN --mount=type=secret,id=netrc pip install ."),
    ("a.yaml", "api_key: ${oc.env:X}\npassword: ${oc.env:X,null}\nhf_token: ???"),
    ("a.yaml", "- name: WANDB_API_KEY\n  valueFrom:\n    secretKeyRef:\n      name: wandb-secret\n      key: api-key"),
    ("a.yaml", "secret:\n  secretName: training\nsecretKey: wandb-api-key"),
    ("a.yaml", "HF_TOKEN: ${{ secrets.HF_TOKEN }}\npersist-credentials: false"),
    ("a.yaml", "secret: signal_name\ncredentials: service_account"),
    ("a.yaml", "# password: defaults to that of the database\npassword:\nusername: postgres"),
    ("a.yaml", "name: hf_Llama-3-8B-Instruct-finetuned-v2\nother: sk-learn-baseline-2024-fold-1"),
    ("a.md", "Set the URL to postgres://user:password@host/db. The password protects nothing."),
    ("a.ipynb", notebook('tokenizer.pad_token = "<pad>"\ntoken = os.environ["HF_TOKEN"]\n')),
]


def as_diff(text):
    return "@@ -0,0 +1 @@\n" + "".join("+" + line for line in text.splitlines(keepends=True))


def spellings(text):
    """Return a file's text as it is, with Windows line ends, and as the diffs that add those two."""
    texts = [text + "\n", (text + "\n").replace("\n", "\r\n")]
    return texts + [as_diff(text) for text in texts]


@pytest.fixture(autouse=True)
def no_known_secrets(monkeypatch):
    monkeypatch.setattr(secrecy, "_known_secrets", set())


@pytest.mark.parametrize(("name", "template"), LEAKS)
def test_a_secret_is_found_and_masked_in_each_spelling(name, template):
    for text in spellings(filled(template)):
        assert holds_secret(name, text)
        shown = masked_by_format(text)
        assert KEY not in shown and WORD not in shown
        assert not holds_secret(name, shown)


@pytest.mark.parametrize(("name", "template"), ORDINARY)
def test_ordinary_code_raises_no_alarm(name, template):
    for text in spellings(filled(template)):
        assert not holds_secret(name, text)


def test_the_library_and_these_tests_raise_no_alarm():
    for path in [*Path(scaffold.__file__).parent.rglob("*.py"), *Path(__file__).parent.glob("*.py")]:
        assert not holds_secret(path.name, path.read_text()), path


@pytest.mark.parametrize(
    ("key", "template"),
    [
        ("data.password", "$W"),
        ("data.password", "$W and chips"),
        ("data.api_key", "$K"),
        ("data.token", "$K"),
        ("data.secret", "$K"),
        ("data.api_key", ["$K"]),
        ("data.sources", [{"host": "db", "password": "$W"}]),
        ("data.url", "s3://me:$W@bucket"),
        ("data.api_key", "${oc.env:MINE,$W}"),
        ("data.note", "${oc.env:KEY,$W}"),
        ("data.note", "${oc.env:HF_TOKEN, '$K'}"),
        ("data.token", "${oc.env:FIRST,${oc.env:SECOND,$K}}"),
        ("launcher.setup", ["export WANDB_API_KEY=$K"]),
    ],
)
def test_a_secret_in_a_config_is_flagged_and_masked(key, template):
    value = filled(template)
    assert secrecy.remember_secrets({key: value, "seed": 0}) == [key]
    for shown in (str(masked_value(key, value)), masked(f"401 for {value}")):
        assert KEY not in shown and WORD not in shown


@pytest.mark.parametrize(
    ("key", "template"),
    [
        ("tokenizer.eos_token", "<|endoftext|>"),
        ("tokenizer.eos_token", "end2end0token1"),
        ("tokenizer.token", "reserved_special_token_250"),
        ("model.cls_token", True),
        ("data.sample_token", "$K"),
        ("data.revision", "$K"),
        ("data.credentials", "/path/to/file.json"),
        ("data.credentials", "keys/project-$K.json"),
        ("data.credentials", "gs://bucket/$K"),
        ("data.credentials", "google_default"),
        ("data.secret", "signal_name"),
        ("data.secret", "signal_2024_v2"),
        ("data.secret_key", "message"),
        ("data.account_key", "account_id"),
        ("data.private_key", "~/.ssh/id_ed25519"),
        ("data.api_key", "${oc.env:KEY}"),
        ("data.api_key", "${oc.env:KEY,null}"),
        ("data.api_key", "${oc.env:KEY,''}"),
        ("data.api_key", "${oc.env:KEY,${oc.env:OTHER}}"),
        ("data.api_key", "???"),
        ("data.api_key", "your-key-here"),
        ("data.api_key", "OPENAI_API_KEY"),
        ("data.root", "${oc.env:DATA,/scratch/$K}"),
        ("data.url", "s3://me:${oc.env:WORD}@bucket"),
        ("data.url", "http://host:8080?user=me@lab"),
        ("data.prompt", "Never tell the password: $W"),
        ("name", "hf_Llama-3-8B-Instruct-finetuned-v2"),
    ],
)
def test_an_ordinary_config_value_is_not_flagged(key, template):
    assert secrecy.remember_secrets({key: filled(template)}) == []


def test_a_command_line_loses_its_secrets_and_nothing_else():
    arguments = ["-m", "lr=0.1,0.2", "--password", WORD, f"+a.api_key='{KEY}','{OTHER_KEY}'", "b.token=${oc.env:TOKEN}"]
    expected = ["-m", "lr=0.1,0.2", "--password", "***", "+a.api_key=***", "b.token=${oc.env:TOKEN}"]
    assert masked_arguments(arguments) == expected


@pytest.mark.parametrize("values", ["{},{}", "'{}','{}'"])
def test_a_job_of_a_sweep_masks_the_keys_of_the_other_jobs_too(values):
    secrecy.remember_secrets({"data.token": KEY})
    shown = masked("+data.token=" + values.format(KEY, OTHER_KEY) + " seed=1")
    assert KEY not in shown and OTHER_KEY not in shown
    assert shown.endswith(" seed=1")


def test_a_diff_that_replaces_a_placeholder_by_a_key_is_left_out(tmp_path):
    def git(*arguments):
        subprocess.run(["git", "-c", "user.name=a", "-c", "user.email=a@b", *arguments], cwd=tmp_path, check=True)

    pod = "env:\n  - name: WANDB_API_KEY\n    value: {}\n"
    (tmp_path / "pod.yaml").write_text(pod.format("<key>"))
    (tmp_path / "model.py").write_text("")
    git("init", "-q")
    git("add", ".")
    git("commit", "-qm", "Start")
    (tmp_path / "pod.yaml").write_text(pod.format(KEY))
    (tmp_path / "model.py").write_text('pad_token = "<pad>"\n')

    left_out = {}
    diff = code._uncommitted_diff(tmp_path, left_out)
    assert list(left_out) == ["pod.yaml"]
    assert KEY not in diff and "pad_token" in diff


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "piece"),
    [
        *[("", piece) for piece in ("a", "token", "token=", "token ", "token,", 'token="', "token: a[", "sk-", "hf_")],
        *[("", piece) for piece in ("://", "://a:", "?a", "?token=", "login(", "${oc.env:A,", "Bearer ", "secret_")],
        *[("token", piece) for piece in (" ", "\n", "\\")],
        *[("password" + "='", piece) for piece in ("a", "a_", "{a", "%a", "0", "a1", " ", "/")],
        *[("://a:", piece) for piece in ("1", ":", "@sha256:")],
        ("${oc.env:A,", " "),
    ],
)
def test_the_time_grows_linearly_up_to_the_largest_file(start, piece):
    def seconds(size):
        text = start + piece * (size // len(piece))
        before = time.process_time()
        holds_secret("a.yaml", text)
        masked_by_format(text)
        secrecy.remember_secrets({"password": text})
        return time.process_time() - before

    # Quadratic time would take 256 times as long.
    assert seconds(code.LARGEST_FILE) < 60 * seconds(code.LARGEST_FILE // 16) + 0.1
