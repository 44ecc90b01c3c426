"""`mirror=` on an S3 server that runs on loopback."""

import functools
import http.server
import io
import secrets
import shutil
import signal
import socket
import threading
import time

import pytest

from scaffold.base.remote import Remote, StoreError
from tests.harness import SCRIPTS, Process, assert_same_run, bits, status, until, weights

pytestmark = pytest.mark.slow


class Server:
    """moto's, which keeps its buckets while it is stopped. `fault` may answer a request in its place."""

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
        self.fault = lambda request, respond: None
        self.has_stopped = threading.Event()

    def start(self):
        moto = pytest.importorskip("moto.server")
        self.app = moto.DomainDispatcherApplication(moto.create_backend_app)
        serving = pytest.importorskip("werkzeug.serving")
        self.server = serving.make_server("127.0.0.1", self.port, self.answer, threaded=True)
        threading.Thread(target=self.server.serve_forever, daemon=True).start()

    def answer(self, request, respond):
        return self.fault(request, respond) or self.app(request, respond)

    def stop(self):
        self.has_stopped.set()
        self.server.shutdown()
        self.server.server_close()

    def names(self):
        return [each["Key"] for each in self.client.list_objects_v2(Bucket=self.bucket).get("Contents", [])]


def refuse(request, respond):
    request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
    respond("403 Forbidden", [("Content-Type", "application/xml")])
    return [b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"]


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
    until(lambda: (lab["a"] / "status.json").exists() and status(lab["a"]).get("mirrored") == 8)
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
    stored = [s3.client.get_object(Bucket=s3.bucket, Key=name)["Body"].read() for name in s3.names()]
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


@pytest.mark.parametrize("end", ["signal", "finish"])
def test_a_store_that_never_answers_holds_up_neither_the_steps_nor_the_end(lab, s3, end):
    process = lab.start("name=a", f"mirror=s3://{s3.bucket}", WAIT="10,16")
    until(lambda: (lab["a"] / "status.json").exists() and status(lab["a"]).get("mirrored") == 8)
    s3.fault = lambda *_: s3.has_stopped.wait() and None
    (lab.path / "go10").touch()
    until(lambda: status(lab["a"])["saved"] >= 15)  # The run then waits for go16.
    if end == "signal":
        process.send(signal.SIGTERM, group=True)
    (lab.path / "go16").touch()
    said = process.wait(128 + signal.SIGTERM if end == "signal" else 1).output  # The store stays silent until later.
    assert "the mirror has step 8" in said and status(lab["a"])["saved"] >= 15


def test_a_bucket_that_may_not_delete_gets_every_milestone_and_the_end(lab, s3, reference):
    s3.fault = lambda request, respond: request["REQUEST_METHOD"] == "DELETE" and refuse(request, respond)
    args = "checkpoint.keep=1", "checkpoint.keep_every=6"
    for stop_at in (2, 7, 13):
        lab.train("name=a", f"mirror=s3://{s3.bucket}", *args, f"stop_at={stop_at}", expect=75)
        shutil.rmtree(lab.outputs)
    assert lab.train("name=a", f"mirror=s3://{s3.bucket}", *args).output.count("Warning") == 1
    assert_same_run(lab["a"], reference(*args))
    assert {f"a/checkpoints/step_{step:08d}/checkpoint.json" for step in (6, 12, 18, 20)} <= set(s3.names())


def test_a_large_file_survives_a_failed_upload_and_a_dropped_download(tmp_path, s3):
    remote, content = Remote(f"s3://{s3.bucket}/a"), secrets.token_bytes(2**20) * 60
    remote.put("large", io.BytesIO(content))
    s3.fault = lambda request, respond: "partNumber=2" in request["QUERY_STRING"] and refuse(request, respond)
    with pytest.raises(StoreError, match="Access Denied"):
        remote.put("large", io.BytesIO(content[::-1]))
    assert not s3.client.list_multipart_uploads(Bucket=s3.bucket).get("Uploads")

    def drop_once(request, respond):
        if "HTTP_RANGE" in request:
            s3.fault = lambda *_: None
            return [b"".join(s3.app(request, respond))[:1000]]

    s3.fault = drop_once
    remote.get("large", tmp_path / "large")
    assert s3.fault is not drop_once and (tmp_path / "large").read_bytes() == content


def test_a_launch_aborts_its_own_unfinished_uploads_and_no_key_leads_out_of_a_folder(lab, s3):
    lab.train("name=a", f"mirror=s3://{s3.bucket}", "stop_at=4", expect=75)
    s3.client.put_object(Bucket=s3.bucket, Key="a/inner/mirror.json", Body=b"{}")
    for key in ("a/checkpoints/step_00000008/model.pt", "a/inner/model.pt", "ab/model.pt"):
        s3.client.create_multipart_upload(Bucket=s3.bucket, Key=key)
    for key in (f"a/{lab.path}/outside/code/marker", "a/code/../../../../outside/code/marker"):
        s3.client.put_object(Bucket=s3.bucket, Key=key, Body=b"marker")
    shutil.rmtree(lab.outputs)
    lab.train("name=a", f"mirror=s3://{s3.bucket}")
    lab.scaffold("table", f"s3://{s3.bucket}/a")
    left = [each["Key"] for each in s3.client.list_multipart_uploads(Bucket=s3.bucket)["Uploads"]]
    assert sorted(left) == ["a/inner/model.pt", "ab/model.pt"] and not list(lab.path.rglob("marker"))


@pytest.mark.parametrize("protocol", ["s3", "http"])
def test_weights_are_read_from_a_place_that_cannot_be_listed(lab, s3, reference, protocol):
    folder = reference() / "checkpoints/latest"
    s3.client.upload_file(folder / "model.pt", s3.bucket, "model.pt")
    s3.fault = lambda request, respond: "list-type" in request["QUERY_STRING"] and refuse(request, respond)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as web:
        threading.Thread(target=web.serve_forever, daemon=True).start()
        place = f"s3://{s3.bucket}" if protocol == "s3" else f"http://127.0.0.1:{web.server_port}"
        lab.train("name=a", f"init_from={place}/model.pt", "steps=0")
        web.shutdown()
    assert bits(weights(lab["a"])) == bits(weights(reference()))


def test_a_small_file_is_sent_with_the_checksum_by_which_a_server_rejects_half_a_request(s3):
    checksums = []
    s3.fault = lambda request, _: checksums.append(request.get("HTTP_CONTENT_MD5"))
    Remote(f"s3://{s3.bucket}/a").put("small", io.BytesIO(b"abc"))
    assert checksums == ["kAFQmDzST7DWlj99KOF/cg=="]  # the digest of "abc" in RFC 1321
