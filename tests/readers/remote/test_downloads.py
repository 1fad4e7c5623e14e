"""Errors, stalls, cuts and changes on the way never become data, and the cache stays within its bound."""

import contextlib
import errno
import gc
import itertools
import json
import os
import random
import subprocess
import sys
import threading
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

import blobflow as bf
from blobflow.readers.io.byte_source import byte_source
from blobflow.readers.io.remote import durability
from blobflow.readers.io.remote.file import RemoteFile
from blobflow.runtime.system.sandbox import PathSandbox
from support.network import self_signed
from support.processes import ROOT, started
from support.servers import Place, Server, all_numbers, numbers_in, shard


def read(url, **keywords):
    with bf.stream(url, **{"batch_size": 5} | keywords) as stream:
        return all_numbers(stream)


def entries(cache):
    return [path for path in (cache / "remote").iterdir() if path.name != "usage"]


@pytest.mark.parametrize("fault", [500, 503, 429, "cut", "stall"])
def test_a_failed_download_is_tried_again(place, fault, monkeypatch):
    if fault == "stall":
        monkeypatch.setenv("BLOBFLOW_REMOTE_TIMEOUT", "0.5")
    url, left = place.shards([10] * 3), place.server.fail(fault, path="01.tfrecord")
    assert read(url) == list(range(30)) and not left


def restart(monkeypatch):
    other = durability._boot_tag() + 1
    monkeypatch.setattr(durability, "_boot_tag", lambda: other)


@pytest.fixture
def synced_late(monkeypatch):
    if sys.platform != "linux":
        pytest.skip("other systems sync each download at once")
    monkeypatch.setattr(durability, "is_local", lambda descriptor: True)
    monkeypatch.setattr(durability, "_unsynced", deque())


@pytest.mark.usefixtures("synced_late")
def test_a_download_that_the_disk_has_failed_to_take_is_fetched_again(web, monkeypatch):
    (file := remote_file(web, b"first")).downloaded().close()
    monkeypatch.setattr(durability, "_WRITTEN_BACK_SECONDS", -1)
    monkeypatch.setattr(os, "fsync", mock.Mock(side_effect=[OSError(errno.EIO, "failed"), None, None]))
    assert file.read_range(0, 5) == b"first" and len(web.server.sent) == 2


@pytest.mark.usefixtures("synced_late")
def test_a_download_that_may_not_have_reached_the_disk_is_not_read_after_a_restart(web, only_loopback, monkeypatch):
    url = web.shards([10])
    assert read(url) == read(url) == list(range(10)) and len(web.server.sent) == 1
    for path in entries(only_loopback):
        status = path.stat()
        path.write_bytes(bytes(status.st_size))  # as a crash can leave it
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    restart(monkeypatch)
    assert read(url) == list(range(10)) and len(web.server.sent) == 2


@pytest.mark.usefixtures("synced_late")
@pytest.mark.parametrize("later", ["reuse", "another download", "nothing, with no boot id", "nothing, on NFS"])
def test_a_download_is_synced_later_and_then_outlasts_a_restart(web, monkeypatch, later):
    with monkeypatch.context() as patch:
        patch.setattr(durability, "is_local", lambda descriptor: "NFS" not in later)
        if "boot id" in later:
            patch.setattr(durability, "_boot_tag", lambda: None)
        (file := remote_file(web, b"first")).downloaded().close()
    monkeypatch.setattr(durability, "_WRITTEN_BACK_SECONDS", -1)
    if later == "reuse":
        file.downloaded().close()
    elif later == "another download":
        web.put("b.bin", b"second")
        file.at(file.url.path.replace("a.bin", "b.bin")).downloaded().close()
    restart(monkeypatch)
    sent = len(web.server.sent)
    assert file.read_range(0, 5) == b"first" and len(web.server.sent) == sent


def test_a_server_that_asks_for_a_pause_gets_one(web, monkeypatch):
    monkeypatch.setattr("blobflow.readers.io.remote.client._pause", (pauses := []).append)
    url = web.shards([10])
    for asked in ("30", "86400", "soon"):
        web.server.error_headers["Retry-After"] = asked
        web.server.fail(429)
        web.put("part-00.tfrecord", shard(range(10), size=len(asked)))
        assert read(url) == list(range(10))
    assert list(map(int, pauses)) == [30, 60, 0]


def remote_file(place, data):
    place.put("a.bin", data)
    return byte_source(url := f"{place.url}/a.bin", PathSandbox().allowing(url))


def test_neighbouring_blocks_come_in_one_request_and_a_footer_comes_alone(place):
    file = remote_file(place, data := random.Random(0).randbytes(8_100_000))
    assert file.read_range(len(data) - 1, len(data)) + file.read_range(len(data) - 900, len(data) - 1) == (
        data[-1:] + data[-900:-1]
    )
    file.prefetch([(1000, 700_000), (700_000, 1_500_000)])
    assert file.read_range(500_000, 1_400_000) == data[500_000:1_400_000]
    assert [size for _, size in place.server.sent] == [1 << 16, 12 << 17]


@pytest.mark.parametrize("cache_mb", ["0.2", "100"])
def test_any_ranges_are_read_from_several_threads_through_faults(web, monkeypatch, cache_mb):
    monkeypatch.setenv("BLOBFLOW_CACHE_MB", cache_mb)
    data = random.Random(0).randbytes(1_500_000)
    files = [remote_file(web, data) for _ in range(2)]  # as two processes would have
    web.server.fail("cut", None, 503, "cut", None, "cut")

    def check(seed):
        rng = random.Random(seed)
        start, stop = sorted(rng.choice([rng.randrange(len(data)), len(data) - rng.randrange(9)]) for _ in range(2))
        rng.choice(files).prefetch([(start // 2, start)])
        return rng.choice(files).read_range(start, stop) == data[start:stop]

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(check, range(24)))


def test_a_folder_of_images_keeps_no_object_for_each(gs):
    for i in range(2000):
        gs.put(f"set/{i % 3}/{i}.jpg", b"%d" % i)
    with bf.stream(f"{gs.url}/set/", batch_size=2, indices=[0, 1999]) as stream:
        assert [batch["image"].tolist() for batch in stream] == [[b"0", b"998"]]
        assert sum(type(each) is RemoteFile for each in gc.get_objects()) < 1000


@pytest.mark.parametrize("lacking", ["has_ranges", "has_tags", "has_lengths"])
def test_a_plainer_server_works_too(web, lacking):
    setattr(web.server, lacking, False)
    url, left = web.shards([10] * 3), web.server.fail("cut", "cut", path="01.tfrecord")
    assert read(url) == list(range(30)) and not left


def test_a_large_file_comes_in_parts_and_a_cut_one_goes_on_where_it_ended(place, monkeypatch):
    monkeypatch.setattr("blobflow.readers.io.remote.file._PART_BYTES", 30_000)
    place.put("all.tar", data := shard(range(20), "tar", 3000))
    left = place.server.fail("cut", 503, "cut")
    assert read(f"{place.url}/all.tar") == list(range(20)) and not left
    sizes = [size for _, size in place.server.sent]
    assert max(sizes) == 30_000 and sum(sizes) <= len(data) + 30_000


@pytest.mark.parametrize("fault", [403, "cut"])
def test_a_lasting_failure_comes_after_the_good_batches_and_is_never_skipped(web, fault, only_loopback):
    url, web.server.has_ranges, seen = web.shards([10] * 3), False, []
    left = web.server.fail(*[fault] * 1000, path="02.tfrecord")
    with bf.stream(url, batch_size=5, on_error="skip") as stream:
        loop = iter(stream)
        with pytest.raises(
            bf.DataError, match=r"cannot fetch .*part-02.tfrecord: the (server replied 403|reply was cut)"
        ):
            for batch in loop:
                seen += numbers_in(batch)
        assert seen == list(range(len(seen))) and len(seen) >= 15 and not stream.skipped
        left.clear()
        assert seen + all_numbers(loop) == list(range(30))
    assert not [path for path in entries(only_loopback) if path.suffix]


def test_an_object_that_changes_after_the_listing_is_an_error(place):
    url = place.shards([10] * 30)
    with bf.stream(url, batch_size=5) as stream:
        place.put("part-29.tfrecord", shard(range(300, 310)))  # of the same size
        with pytest.raises(bf.DataError, match="part-29.tfrecord changed while it was being read"):
            all_numbers(stream)


def test_the_halves_of_two_versions_are_never_joined(place):
    place.put("all.tfrecord", shard(range(10)))
    downloads = itertools.count()

    def fault(request):
        if request.command == "GET" and next(downloads) == 0:
            return "cut"
        if request.command == "GET":
            place.put("all.tfrecord", shard(range(10, 20)))

    place.server.fault = fault
    with pytest.raises(bf.DataError, match="changed while it was being read"):
        read(f"{place.url}/all.tfrecord")
    assert read(f"{place.url}/all.tfrecord") == list(range(10, 20))


def test_a_download_is_reused_until_its_object_changes(place):
    url = place.shards([10] * 3)
    with bf.stream(url, batch_size=5) as stream:
        state = stream.state_dict()
        assert all_numbers(stream) == read(url) == list(range(30))
    assert len(place.server.sent) == 3
    place.put("part-01.tfrecord", shard(range(50, 60)))
    assert read(url) == [*range(10), *range(50, 60), *range(20, 30)] and len(place.server.sent) == 4
    with bf.stream(url, batch_size=5) as stream, pytest.raises(bf.DataError, match="another data set"):
        stream.load_state_dict(state)


def test_what_is_missing_is_named(place):
    place.shards([1] * 2)
    for name, message in {
        "part-{00..02}.tfrecord": "part-02.tfrecord does not exist",
        "other.tar": "other.tar does not exist",
        "*.tar": "no database matches",
    }.items():
        with pytest.raises(bf.DataError, match=message):
            read(f"{place.url}/{name}")


def test_a_server_that_lists_nothing_needs_braces(web):
    url = web.shards([2] * 3)
    web.server.fault = lambda request: None if request.key else 403
    with pytest.raises(bf.DataError, match="(?s)does not list.*braces"):
        read(url)
    assert read(url.replace("*", "{00..02}")) == list(range(6))


def test_the_cache_stays_within_its_bound(web, only_loopback, monkeypatch):
    monkeypatch.setenv("BLOBFLOW_CACHE_MB", "1")
    url, seen, most = web.shards([10] * 60, "tar", 5000), [], 0  # 5 MB
    with bf.stream(url, batch_size=10, shuffle="blocks", window_blocks=2, prefetch=2, epochs=2) as stream:
        for batch in stream:
            seen += numbers_in(batch)
            with contextlib.suppress(FileNotFoundError):  # an entry was evicted meanwhile
                most = max(most, sum(os.path.getsize(path) for path in entries(only_loopback) if not path.suffix))
    assert Counter(seen) == Counter([*range(600)] * 2) and 0 < most <= 1 << 20
    with pytest.raises(bf.DataError, match="(?s)needs all of .* at once.*BLOBFLOW_CACHE_MB"):
        read(url, indices=[599])


def test_a_cut_entry_of_the_cache_is_fetched_again(web, only_loopback):
    url = web.shards([10] * 2)
    read(url)
    for path in entries(only_loopback):
        os.truncate(path, 0)
    assert read(url) == list(range(20))


_READ = """import sys, blobflow as bf
print(sum(len(batch["bin"]) for batch in bf.stream(sys.argv[1], shuffle=True)))"""


@pytest.mark.slow
def test_processes_share_downloads_and_outlive_one_that_is_killed(web):
    url, is_downloading = web.shards([10] * 8), threading.Event()

    def fault(request):
        if request.command == "GET" and "part-05" in request.key and not is_downloading.is_set():
            is_downloading.set()
            return "stall"

    web.server.fault = fault
    with started(_READ, url):
        assert is_downloading.wait(120)
    web.server.sent.clear()
    with started(_READ, url) as first, started(_READ, url) as second:
        assert first.communicate() == second.communicate() == ("80\n", "")
    assert set(Counter(web.server.fetched()).values()) == {1}


def test_closing_a_stream_does_not_wait_for_a_stalled_server(web):
    url, is_stalled = web.shards([10] * 2), threading.Event()
    web.server.fault = lambda request: (
        request.command == "GET" and "01" in request.key and (is_stalled.set() or "stall") or None
    )
    stream = bf.stream(url, batch_size=20)
    threading.Thread(target=lambda: is_stalled.wait(60) and stream.close()).start()
    with pytest.raises(bf.Closed):
        next(iter(stream))


def test_wrong_credentials_say_where_they_come_from(s3, monkeypatch):
    url = s3.shards([1] * 2)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    with pytest.raises(bf.DataError, match="(?s)403.*AWS_SECRET_ACCESS_KEY") as error:
        read(url)
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize("has_keys", [True, False])
def test_credentials_may_come_from_a_profile(s3, has_keys, monkeypatch):
    url = s3.shards([2] * 2)
    key, secret = os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY"):
        monkeypatch.delenv(f"AWS_{name}")
    with pytest.raises(bf.DataError, match="403"):
        read(url)
    monkeypatch.setenv("AWS_PROFILE", "work")
    with pytest.raises(bf.DataError, match="no such profile"):
        read(url)
    Path("credentials").write_text(f"aws_secret_access_key = {secret}")
    with pytest.raises(bf.DataError, match="not a file of AWS profiles") as error:
        read(url)
    assert secret not in str(error.value)
    if has_keys:
        Path("credentials").write_text(f"[work]\naws_access_key_id = {key}\naws_secret_access_key = {secret}")
    else:
        pytest.importorskip("boto3")
        Path("credentials").write_text(json.dumps({"Version": 1, "AccessKeyId": key, "SecretAccessKey": secret}))
        Path("config").write_text(f"[profile work]\ncredential_process = cat {Path('credentials').rename('keys')}")
    assert read(url) == [0, 1, 2, 3]


_RANK = """import os, sys, torch.distributed as job, blobflow as bf
from support.servers import Place, Server, all_numbers
os.environ["BLOBFLOW_CACHE"] = f"machine{os.environ['RANK']}"
job.init_process_group("gloo")
batches = list(bf.stream(sys.argv[1], batch_size=8, shuffle=True, shard="auto"))
with open(f"rank{job.get_rank()}", "w") as file:
    print([len(batches), all_numbers(batches)], file=file)
job.barrier()
job.destroy_process_group()"""


@pytest.mark.slow
def test_ranks_on_two_machines_take_equal_steps_and_fetch_about_their_shares(web):
    pytest.importorskip("torch")
    url = web.shards(counts := [5 + n * 7 % 11 for n in range(40)])
    Path("rank.py").write_text(_RANK)
    environment = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests'}"}
    subprocess.run([sys.executable, "-m", "support.loopback_torchrun", "rank.py", url], env=environment, check=True)
    (steps, first), (other_steps, second) = (json.loads(Path(f"rank{rank}").read_text()) for rank in range(2))
    assert steps == other_steps and sorted(first + second) == list(range(sum(counts)))
    assert len(web.server.sent) <= 40 * 1.4


def test_a_missing_library_names_the_extra(gs, monkeypatch):
    monkeypatch.setattr("blobflow.readers.io.remote.buckets._libraries", {})
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(bf.Unsupported, match=r"blobflow\[remote\]"):
        read(f"{gs.url}/a.tar")


def test_a_row_group_that_cannot_be_fetched_is_never_skipped(web):
    pa, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pa.table({"i": range(100_000)}), "a.parquet", row_group_size=500)
    web.put("a.parquet", Path("a.parquet").read_bytes())
    web.server.fault = lambda request: 403 if request.headers.get("Range", "").startswith("bytes=262144-") else None
    with pytest.raises(bf.DataError, match="cannot fetch .*403"):
        list(bf.stream(f"{web.url}/a.parquet", on_error="skip", batch_size=100))


def test_https_to_a_plain_server_says_so(web):
    with pytest.raises(bf.DataError, match="the TLS connection failed"):
        read(web.shards([1]).replace("http", "https"))


def test_https_needs_a_trusted_certificate(tmp_path, monkeypatch):
    tls = self_signed(tmp_path)
    with Server(tls=tls) as server:
        url = Place(server, server.url, server.files.__setitem__).shards([10] * 3)
        with pytest.raises(bf.DataError, match="(?s)certificate is not valid.*SSL_CERT_FILE"):
            read(url)
        monkeypatch.setenv("SSL_CERT_FILE", str(tls["certificate"]))
        left = server.fail("cut", path="01.tfrecord")
        assert read(url) == list(range(30)) and not left
        server.fault = lambda request: url.replace("https", "http").replace("*", "00")
        with pytest.raises(bf.DataError, match="not encrypted"):
            read(url)
