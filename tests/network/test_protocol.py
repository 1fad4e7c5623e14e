"""A producer as another language would write it, with only grpcio and the generated messages; and bad requests."""

import random
import struct
from collections import deque
from queue import SimpleQueue

import pytest

import blobflow as bf
from blobflow.network.entries import decode_entries, encode_entry, parse_request, take_request
from blobflow.proto.queues_pb2 import Blob, Close, Entry, Open, ProduceReply, ProduceRequest
from blobflow.readers.queues.packed import unpacked
from support.network import PATIENCE, described, drained, with_queue

grpc = pytest.importorskip("grpc")


class Call:
    def __init__(self, channel):
        self._requests = SimpleQueue()
        produce = channel.stream_stream("/blobflow.queues.v1.Queues/Produce", None, ProduceReply.FromString)
        self.replies = produce(iter(self._requests.get, None), timeout=PATIENCE)
        self.replies.add_done_callback(lambda _: self._requests.put(None))

    def send(self, request):
        """Sends a request, or any bytes, or with None ends the requests. Returns the reply."""
        self._requests.put(request.SerializeToString() if isinstance(request, ProduceRequest) else request)
        return next(self.replies)

    def refusal(self, request):
        with pytest.raises(grpc.RpcError) as raised:
            self.send(request)
        return f"{raised.value.code().name}: {raised.value.details()}"


def opening(**more):
    return ProduceRequest(open=Open(**{"queue": "q", "producer": "me", **more}))


def entries(*blobs):
    return ProduceRequest(entries=[Entry(blobs=[Blob(data=x) if isinstance(x, bytes) else x]) for x in blobs])


@pytest.fixture
def served(address):
    with with_queue() as ws, grpc.insecure_channel(address) as channel:
        ws.listen(address, producers=1, reconnect_timeout=PATIENCE)
        yield ws.queue("q"), channel


def test_a_plain_client_produces(served):
    queue, channel = served
    call = Call(channel)
    assert call.send(opening()) == ProduceReply(accepted=0, room=100, num_blobs=1)
    matrix = Blob(type=Blob.INT16, dims=[2, 1], data=struct.pack("<2h", -1, 258), lod=[{"offsets": [0, 2]}])
    strings = Blob(type=Blob.STRING, dims=[3], lengths=[1, 0, 2], data=b"abc")
    assert call.send(entries(b"record", matrix, strings, Blob(type=Blob.BOOL, data=b"\7"))).accepted == 4
    assert call.send(ProduceRequest()).room == 96
    call.send(ProduceRequest(close=Close()))
    assert call.replies.code() == grpc.StatusCode.OK
    (record, sequences, words, flag), end = drained(queue)
    assert (record, sequences[0].tolist(), words.tolist()) == (b"record", [[-1], [258]], [b"a", b"", b"bc"])
    assert flag.tobytes() == b"\1" and isinstance(end, bf.EndOfData)


def test_resuming_shuts_out_the_earlier_call(served):
    queue, channel = served
    old, new = Call(channel), Call(channel)
    old.send(opening())
    old.send(entries(b"0"))
    assert "in use already" in Call(channel).refusal(opening())
    assert new.send(opening(resume=True)).accepted == 1
    assert old.refusal(entries(b"1")).startswith("UNAVAILABLE")
    new.send(entries(b"1"))
    new.send(ProduceRequest(close=Close()))
    again = Call(channel)  # as after a lost reply
    assert again.send(opening(resume=True)).accepted == again.send(ProduceRequest(close=Close())).accepted == 2
    assert drained(queue)[0] == [b"0", b"1"]


def test_the_end_of_a_call_is_not_the_end_of_the_data(served):
    queue, channel = served
    call = Call(channel)
    call.send(opening(label="rust\x1b[2J"))
    call.send(entries(b"good"))
    assert "without `close`" in call.refusal(None)
    queue.close()  # nor does the workspace's own close hide it
    blobs, end = drained(queue)
    assert blobs == [b"good"] and isinstance(end, bf.DataError) and r"(rust\x1b[2J) died" in str(end)


def test_a_bad_first_request_leaves_the_queue_alone(served):
    queue, channel = served
    for request, cause in [
        (b"\xff", "not a ProduceRequest"),
        (entries(b"x"), "must have `open`"),
        (opening(producer=""), "1 to 128"),
        (opening(queue="é" * 100_000), "NOT_FOUND"),
        (opening(resume=True), "does not know this producer"),
        (None, "without `close`"),
    ]:
        assert cause in Call(channel).refusal(request)
    with pytest.raises(bf.Timeout):
        queue.get(0)


def test_a_bad_request_is_refused_whole(served):
    queue, channel = served
    first = Call(channel)
    first.send(opening())
    first.send(entries(b"good"))
    bad_blobs = [
        (Blob(type=99), "type 99 is unknown"),
        (Blob(dims=[1], data=b"x"), "cannot be BYTES"),
        (Blob(type=Blob.FLOAT, dims=[1 << 40], data=bytes(4)), "but it holds 4"),
        (Blob(type=Blob.UINT8, dims=[-1, -1], data=b"x"), "not a possible shape"),
        (Blob(type=Blob.UINT8, dims=[0, 1 << 62]), "not a possible shape"),
        (Blob(type=Blob.UINT8, dims=[1] * 33, data=b"x"), "limit is 32"),
        (Blob(type=Blob.STRING, dims=[1 << 40]), "lengths, but it has 0"),
        (Blob(type=Blob.STRING, dims=[2], lengths=[(1 << 32) - 1, 2], data=b"x"), "add up to"),
        (Blob(type=Blob.UINT8, dims=[1], data=b"x", lod=[{"offsets": [0, 9]}]), "level 0 of the lod"),
        (Blob(type=Blob.UINT8, dims=[1], data=b"x", lod=[{}]), "lod must be"),
    ]
    for request, cause in [
        *((entries(b"beside it", blob), cause) for blob, cause in bad_blobs),
        (ProduceRequest(entries=[Entry(blobs=[Blob()]), Entry()]), "1 blob (num_blobs), not 0"),
        (opening(), "only the first request"),
        (entries(bytes(64 << 20)), "RESOURCE_EXHAUSTED"),
        (b"\x12\0" * (1 << 22), "limit of 1 MiB"),  # millions of empty entries
        (entries(bytes(2 << 20)).SerializeToString()[:-1], "not a ProduceRequest"),
    ]:
        call = Call(channel)
        assert call.send(opening(resume=True)).accepted == 1
        assert cause in call.refusal(request)
    queue.close()
    blobs, end = drained(queue)
    assert blobs == [b"good"] and isinstance(end, bf.DataError) and "sent a bad request" in str(end)


def test_damaged_requests_give_an_error_or_the_entries_that_protobuf_finds(monkeypatch):
    rng, refused = random.Random(0), 0
    array = Blob(type=Blob.FLOAT, dims=[2, 1], data=bytes(8), lod=[{"offsets": [0, 1]}, {"offsets": [0, 2]}])
    sound = entries(b"x", array, Blob(type=Blob.STRING, dims=[2], lengths=[1, 2], data=b"abc")).SerializeToString()

    def decoded(message, large):
        monkeypatch.setattr("blobflow.network.entries._LARGE_ENTRY_BYTES", large)
        try:
            return [list(map(described, unpacked(entry))) for entry in decode_entries(parse_request(bytes(message)))]
        except bf.DataError:
            return None

    for _ in range(3000):
        message = bytearray(sound)
        for _ in range(rng.randint(1, 3)):
            message[rng.randrange(len(message))] = rng.choice([0, 1, 2, 4, 42, 255, rng.randrange(256)])
        in_place, by_protobuf = decoded(message, 0), decoded(message, 1 << 20)
        assert in_place is None or repr(in_place) == repr(by_protobuf)  # as text, for NaN
        refused += in_place is None
    assert 600 < refused < 2900


@pytest.mark.parametrize("size", [10, 800, 20_000, 100_000, 4 << 20])
def test_only_large_entries_share_a_request_that_the_server_takes_apart_itself(size):
    records = [struct.pack("<q", i).ljust(size) for i in range(min(80_000, (12 << 20) // size))]
    unsent, sent, arrived = deque(encode_entry([record]) for record in records), deque(), []
    while unsent:
        request = parse_request(b"".join(take_request(unsent, sent)))
        assert (request.data is not None) == (size >= 100_000)
        arrived += decode_entries(request)
    assert arrived == [(record,) for record in records] and len(sent) == len(records)
