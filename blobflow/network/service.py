"""The server's handlers for the calls of `proto/queues.proto`. Each call has a thread of its own."""

import threading
from collections.abc import Collection, Iterator, Mapping
from itertools import chain
from typing import Any, NoReturn

from blobflow.network.entries import ParsedRequest, decode_entries, parse_request
from blobflow.network.producers import Producer, ProducerGroup, Superseded
from blobflow.network.transport import PING, PRODUCE, ServerEndpoint, import_grpc
from blobflow.proto.errors import Closed, DataError, Error, NetError, Timeout, did_you_mean, listed
from blobflow.proto.queues_pb2 import ProduceReply
from blobflow.readers.queues.queue import BlobsQueue
from blobflow.runtime.threads.waiting import POLL_SECONDS

_STATUS = {
    Closed: "FAILED_PRECONDITION",
    DataError: "INVALID_ARGUMENT",
    NetError: "NOT_FOUND",
    Superseded: "UNAVAILABLE",
    Timeout: "UNAVAILABLE",
}
_DETAIL_CHARACTERS = 500  # escaped, they must fit in the 8 KiB that clients allow for metadata


class Service:
    """Serves the queues among `blobs`, or those in `names`. It is a `grpc.GenericRpcHandler`."""

    def __init__(
        self,
        endpoint: ServerEndpoint,
        blobs: Mapping[str, object],
        names: Collection[str] | None,
        expected: int | None,
        patience: float,
    ) -> None:
        self._endpoint, self._blobs, self._names = endpoint, blobs, names
        self._expected, self._patience = expected, patience
        self._groups: dict[BlobsQueue, ProducerGroup] = {}
        self.calls: set[Any] = set()  # the contexts of the producers' calls
        self._idle_calls: set[Any] = set()  # those that wait for a request
        self._lock = threading.Lock()
        self.is_stopped = False
        self._grpc = grpc = import_grpc()
        self._handlers = {
            PING: grpc.unary_unary_rpc_method_handler(lambda request, context: b""),
            PRODUCE: grpc.stream_stream_rpc_method_handler(self._produce, None, ProduceReply.SerializeToString),
        }

    def service(self, call: Any) -> Any:
        """Picks a call's handler. Without the token, none of its messages is read."""
        if self._endpoint.admits(call.invocation_metadata):
            return self._handlers.get(call.method)
        return self._grpc.stream_stream_rpc_method_handler(self._refuse)

    def review(self) -> None:
        for group in list(self._groups.values()):
            group.review()

    def stop(self) -> None:
        with self._lock:
            self.is_stopped = True
        for group in self._groups.values():
            group.stop()

    def cancel_idle_calls(self) -> None:
        """Ends the calls that cannot see that the service has stopped."""
        for context in list(self._idle_calls):
            context.cancel()

    def _refuse(self, requests: object, context: Any) -> None:
        context.abort(self._grpc.StatusCode.UNAUTHENTICATED, "the token is missing or wrong")

    def _produce(self, messages: Iterator[bytes], context: Any) -> Iterator[ProduceReply]:
        requests = self._requests(messages, context)
        try:
            first = next(requests)
            opening = first.fields.open
            if not first.fields.HasField("open"):
                raise DataError("the first request of a call must have `open`")
            if opening.resume and first.fields.entries:
                raise DataError("a producer that resumes sends `open` alone, and learns where to go on from the reply")
            group = self._group(opening.queue)
            producer = group.join(opening, context)
        except Error as error:
            self._abort(context, error)
        refusal = ""
        self.calls.add(context)
        try:
            for request in chain([first], requests):
                if request is not first and request.fields.HasField("open"):
                    raise DataError("only the first request of a call may have `open`")
                self._apply(request, group, producer, context)
                yield _reply(group.queue, producer)
                if request.fields.HasField("close"):
                    return
        except Closed as error:
            yield _reply(group.queue, producer)  # some of the last request's entries may have been accepted
            self._abort(context, error)
        except Error as error:
            refusal = "" if isinstance(error, _Unfinished) else error.message
            self._abort(context, error)
        finally:
            group.disconnect(producer, context, refusal)
            self.calls.discard(context)

    def _requests(self, messages: Iterator[bytes], context: Any) -> Iterator[ParsedRequest]:
        while True:
            self._idle_calls.add(context)
            try:
                message = next(messages, None)
            except self._grpc.RpcError:
                message = None
            finally:
                self._idle_calls.discard(context)
            if message is None:
                raise _Unfinished("the call ended without `close`")
            yield parse_request(message)

    def _apply(self, request: ParsedRequest, group: ProducerGroup, producer: Producer, context: Any) -> None:
        queue, entries = group.queue, decode_entries(request)
        for width in set(map(len, entries)):
            queue.check_width(width)
        # The entries are put even if the connection breaks meanwhile, unless the producer resumes first.
        done = 0
        while entries and (done := group.put(producer, context, entries, done)) < len(entries):
            queue.wait_for_room(POLL_SECONDS)
        if request.fields.HasField("close"):
            group.finish(producer, context, request.fields.close)
        elif not entries and not request.fields.HasField("open"):
            queue.wait_for_room(POLL_SECONDS)
            group.check_open()

    def _group(self, name: str) -> ProducerGroup:
        with self._lock:
            if self.is_stopped:
                raise Closed("the server has stopped")
            queue = self._find(name)
            if queue not in self._groups:
                self._groups[queue] = ProducerGroup(queue, self._expected, self._patience)
            return self._groups[queue]

    def _find(self, name: str) -> BlobsQueue:
        queues = {key: value for key, value in dict(self._blobs).items() if isinstance(value, BlobsQueue)}
        served = queues.keys() if self._names is None else self._names
        if served and name not in served:
            known = listed(f'"{known}"' for known in sorted(served))
            raise NetError(f'there is no queue "{name:.200}"', did_you_mean(name, served, f"the queues are {known}"))
        if name not in queues:
            raise Timeout(f'no net has made the queue "{name:.200}" yet')
        return queues[name]

    def _abort(self, context: Any, error: Error) -> NoReturn:
        status = next(status for kind, status in _STATUS.items() if isinstance(error, kind))
        context.abort(self._grpc.StatusCode[status], str(error)[:_DETAIL_CHARACTERS])
        raise AssertionError("gRPC's abort raises")


class _Unfinished(DataError):
    """A call's requests have ended without `close`. gRPC reports a broken connection in the same way."""


def _reply(queue: BlobsQueue, producer: Producer) -> ProduceReply:
    room = 0 if queue.is_closed else queue.room
    return ProduceReply(accepted=producer.accepted, room=room, num_blobs=queue.num_blobs)
