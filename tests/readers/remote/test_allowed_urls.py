"""Which URLs a net may read, and that a URL's secrets stay out of all that is shown or kept."""

import base64
import json
import os
import traceback
from pathlib import Path

import numpy as np
import pytest

import blobflow as bf
from support.command import blobflow  # noqa: F401
from support.servers import Server, all_numbers, numbers_in, shard

SECRET = "hunter2"


def net_file(url):
    Path("net.pbtxt").write_text(f"""
        op {{ type: "CreateDB" output: "db" arg {{ name: "db" s: "{url}" }} }}
        op {{ type: "CreateReader" input: "db" output: "reader" arg {{ name: "batch_size" i: 2 }} }}
        op {{ type: "Read" input: "reader" output: ["bin", "i"] }}
        external_output: ["bin", "i"]""")
    return "net.pbtxt"


def signed(url, signature=SECRET):
    return url.replace("://", f"://me:{signature}@") + f"?X-Amz-Signature={signature}"


def run(net, **keywords):
    with bf.Workspace(**keywords) as ws:
        return ws.run(bf.load_net(net), fetch=["i"])


@pytest.mark.parametrize("use", [run, bf.infer, bf.stream])
def test_a_net_from_a_file_reads_only_allowed_urls(place, use):
    net = net_file(place.shards([2, 2]))
    for allowed in ((), f"{place.url}/part", f"{place.url}/other/", "s3://elsewhere/"):
        with pytest.raises(bf.NetError, match="(?s)may not read .*allow_urls="):
            use(net, allow_urls=allowed)
    assert not place.server.requests
    assert use(net, allow_urls=place.url) and place.server.requests


def test_a_net_that_is_padded_keeps_its_allowed_urls(web):
    np.save("rows.npy", np.ones((2, 3)))
    web.put("rows.npy", Path("rows.npy").read_bytes())
    builder = bf.Net()
    reader = builder.CreateReader(builder.CreateDB(db=f"{web.url}/rows.npy"), batch_size=2)
    builder.output(builder.Read(reader, outputs=["ids"]))
    Path("net.pb").write_bytes(builder.to_proto().SerializeToString())
    (batch,) = bf.stream("net.pb", allow_urls=web.url, pad={"ids": 0})
    assert batch["ids_mask"].all()


@pytest.mark.parametrize("command", ["run", "check", "inspect"])
def test_the_command_takes_allow_url(web, command, blobflow):  # noqa: F811
    net = net_file(web.shards([2, 2]))
    status, _, errors = blobflow(command, net, "--device", "cpu")
    assert status == 1 and f"--allow-url {web.url}/" in errors and not web.server.requests
    status, out, errors = blobflow(command, net, "--device", "cpu", "--allow-url", web.url)
    assert status == 0 and "int64" in out, errors


def test_a_url_that_the_user_names_needs_no_leave(web):
    url, net = web.shards([2, 2]), bf.Net()
    net.output(*net.read(url, batch_size=4))
    with bf.Workspace() as ws, bf.Workspace() as other:
        assert numbers_in(ws.run(net, fetch=["i", "bin"])) == [0, 1, 2, 3]
        assert all_numbers(bf.stream(url, workspace=other)) == [0, 1, 2, 3]
    assert all_numbers(bf.stream(net)) == all_numbers(bf.ops.Read(db=url)) == [0, 1, 2, 3] and "i" in bf.infer(net)
    assert all_numbers(bf.stream(net_file("absent.lmdb"), db=url)) == [0, 1, 2, 3]
    with pytest.raises(bf.NetError, match="may not read"):
        bf.stream(net.to_proto())


def test_a_model_never_reads_a_url(web, blobflow):  # noqa: F811
    url, net = web.shards([2, 2]), net_file(web.shards([2, 2]))
    Path("model").mkdir()
    bf.save_net(bf.load_net(net), "model/predict_net.pb")
    bf.save_net(bf.NetDef(name="init"), "model/init_net.pb")
    with pytest.raises(bf.NetError, match="a model may not read URLs"):
        bf.load("model").run({})
    for command in ("run", "check"):
        status, _, errors = blobflow(command, "model", "--allow-url", web.url)
        assert status == 1 and "a model may not read URLs" in errors
    with pytest.raises(bf.NetError, match="a model may not read URLs"):
        bf.stream(url, workspace=bf.Workspace(sealed=True))
    assert not web.server.requests


@pytest.mark.parametrize("path", ["public/../a.tar", "public/%2e%2e/a.tar", "public{,ity}/a.tar", "{public,x}/a.tar"])
def test_a_path_cannot_leave_its_prefix(web, path):
    with pytest.raises(bf.NetError, match="may not"):
        run(net_file(f"{web.url}/{path}"), allow_urls=f"{web.url}/public")
    assert not web.server.requests


def test_a_redirect_must_be_allowed_too_and_gets_no_password(web):
    with Server() as other:
        other.files["a.tfrecord"] = shard(range(2))
        web.server.fault = lambda request: f"{other.url}/a.tfrecord"
        net = net_file(url := signed(f"{web.url}/a.tfrecord"))
        with pytest.raises(bf.NetError, match="may not read .* to which .* redirects"):
            run(net, allow_urls=web.url)
        assert not other.requests
        assert run(net, allow_urls=[web.url, other.url]) and all_numbers(bf.stream(url)) == [0, 1]
        assert not any("Authorization" in headers or SECRET in path for _, path, headers in other.requests)


def test_secrets_reach_the_server_and_nothing_that_is_kept(web, only_loopback):
    web.shards([4, 4])
    url = f"{web.url}/part-{{00..01}}.tfrecord"
    with bf.stream(signed(url), batch_size=2, fields=["i", "bin", "_source"], workspace=bf.Workspace()) as stream:
        loop = iter(stream)
        shown = [next(loop)["_source"], state := stream.state_dict(), stream.net, stream.workspace.sandbox]
        stream.workspace.save("checkpoint")
        assert all_numbers(loop) == list(range(2, 8))
    _, path, headers = web.server.requests[-1]
    assert path.endswith(SECRET) and base64.b64decode(headers["Authorization"].split()[1]) == f"me:{SECRET}".encode()
    files = list(Path().rglob("*"))
    assert SECRET not in repr([shown, files, [file.read_bytes() for file in files if file.is_file()]])

    web.server.sent.clear()
    with bf.stream(signed(url, "renewed"), batch_size=2) as resumed:
        resumed.load_state_dict(json.loads(json.dumps(state)))
        assert all_numbers(resumed) == list(range(2, 8)) and not web.server.sent
    with bf.Workspace() as ws, pytest.raises(bf.NetError, match="may not read"):
        ws.restore("checkpoint")
    with bf.Workspace(allow_urls=signed(url, "renewed")) as ws:
        ws.restore("checkpoint")
        uncounted = {"counts": None}  # how many shards have been counted depends on how far the downloads had come
        assert ws.reader("reader").state_dict() | uncounted == state["readers"]["reader"] | uncounted
        assert web.server.requests[-1][1].endswith("renewed")


def test_a_query_that_names_the_object_is_part_of_its_identity(web):
    web.server.has_tags = False
    for number in range(2):
        web.put(f"get{number}", shard([number]))
    assert all_numbers(bf.stream(f"{web.url}/get?id={{0..1}}", db_type="tfrecord")) == [0, 1]


@pytest.mark.parametrize("fault", [403, 404, 500, "cut", "damaged"])
def test_no_error_shows_a_secret(web, fault, blobflow):  # noqa: F811
    web.put("a.tfrecord", shard([0])[:-1])
    web.server.has_ranges, web.server.fault = False, lambda request: None if fault == "damaged" else fault
    url = signed(f"{web.url}/a.tfrecord")
    with pytest.raises(bf.DataError, match="a.tfrecord") as error:
        list(bf.stream(url))
    shown = ["".join(traceback.format_exception(error.value))]
    for words in (["db", "info", url], ["db", "verify", url], ["run", net_file(url), "--allow-url", web.url]):
        status, *texts = blobflow(*words)
        assert status == 1
        shown += texts
    assert SECRET not in repr([shown, blobflow("check", "net.pbtxt")])


def test_the_command_shows_no_secret_and_resumes_with_a_new_signature(web, blobflow):  # noqa: F811
    web.put("a.tfrecord", shard(range(8)))
    url = f"{web.url}/a.tfrecord"
    commands = [["db", name, signed(url), *json] for name in ("info", "head", "verify") for json in ([], ["--json"])]
    job = ["--allow-url", web.url, "--checkpoint", "job", "--device", "cpu", "--iterations"]
    commands += [
        ["run", net_file(signed(url)), *job, "1"],
        ["inspect", "net.pbtxt", "--allow-url", web.url, "--dot", "x"],
    ]
    for words in commands:
        status, *texts = blobflow(*words)
        assert status == 0 and SECRET not in repr(texts), texts
    kept = [Path("x"), *filter(Path.is_file, Path("job").rglob("*"))]
    assert len(kept) > 1 and not any(SECRET.encode() in file.read_bytes() for file in kept)
    status, _, errors = blobflow("run", net_file(signed(url, "renewed")), *job, "2")
    assert status == 0 and "resum" in errors, errors


def test_a_url_where_only_a_path_goes_shows_no_secret():
    url = "https://me:secret@localhost/a.lmdb?sig=secret"
    for call in (bf.load, lambda url: bf.write_db({"x": [1]}, url), lambda url: bf.stream("a.npz", root=url)):
        with pytest.raises(bf.Error) as raised:
            call(url)
        assert "secret" not in str(raised.value).replace(os.getcwd(), "")


def test_writing_to_a_url_says_what_to_do():
    with pytest.raises(bf.DataError, match="write a file, and then upload it"):
        bf.write_db({"x": [1]}, "s3://bucket/a.lmdb")
