"""`mirror=` on an S3 server that runs on loopback."""

import secrets
import shutil
import socket
import time

import pytest

from tests.harness import SCRIPTS, Process, assert_same_run, status, until

pytestmark = pytest.mark.slow


class Server:
    """moto's, which keeps its buckets while it is stopped."""

    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.env = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": "made-up-id",
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(),
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "1",
        }

    def start(self):
        self.server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", self.port, verbose=False)
        self.server.start()

    def stop(self):
        self.server.stop()


@pytest.fixture
def s3(monkeypatch):
    boto3 = pytest.importorskip("boto3")
    pytest.importorskip("s3fs")
    server = Server()
    for name, value in server.env.items():
        monkeypatch.setenv(name, value)
    server.start()
    server.client = boto3.client("s3", region_name="us-east-1")
    server.bucket = f"runs-{server.port}"
    server.client.create_bucket(Bucket=server.bucket)
    yield server
    server.stop()


def test_a_run_trains_through_an_outage_and_goes_on_from_an_empty_disk(lab, s3, reference):
    args = "name=a", f"mirror=s3://{s3.bucket}/project"
    process = lab.start(*args, "stop_at=17", WAIT="10,16")
    until(lambda: lab.runs() and status(lab["a"]).get("mirrored") == 8)
    s3.stop()
    (lab.path / "go10").touch()
    until(lambda: "The mirror fails" in process.output, 120)
    time.sleep(3)
    assert status(lab["a"])["saved"] > 10 and status(lab["a"])["mirrored"] == 8
    s3.start()
    (lab.path / "go16").touch()
    assert process.wait(75).output.count("Warning") == 1
    shutil.rmtree(lab.outputs)

    lab.train(*args)
    assert_same_run(lab["a"], reference())
    assert "finished" in lab.scaffold("runs", f"s3://{s3.bucket}").output
    names = [each["Key"] for each in s3.client.list_objects_v2(Bucket=s3.bucket)["Contents"]]
    stored = [s3.client.get_object(Bucket=s3.bucket, Key=name)["Body"].read() for name in names]
    assert not any(s3.env["AWS_SECRET_ACCESS_KEY"].encode() in content for content in stored)


def test_a_wrong_bucket_and_wrong_credentials_are_named_before_the_first_step(lab, s3, monkeypatch):
    said = lab.train("name=a", "mirror=s3://no-such-bucket", expect=2).output
    assert "s3://no-such-bucket/a" in said and "does not exist" in said
    assert "no-such-bucket" not in str(s3.client.list_buckets())
    monkeypatch.setattr("moto.settings.INITIAL_NO_AUTH_ACTION_COUNT", 0)
    assert "Access Key Id" in lab.train("name=a", f"mirror=s3://{s3.bucket}", expect=2).output
    assert not lab.outputs.exists()


def test_an_uploads_memory_does_not_grow_with_the_file(lab, s3):
    said = Process(SCRIPTS / "upload_memory.py", f"s3://{s3.bucket}", cwd=lab.path, cold=True).wait().output
    after_100_mb, after_400_mb = map(int, said.split())
    assert after_400_mb - after_100_mb < 30 * 1024
