"""Opens the data to score, matches its fields to the model's inputs, and finds the label."""

import contextlib
import re
from collections.abc import Collection, Mapping, Sequence

from blobflow.proto.errors import Error, NetError, did_you_mean, listed
from blobflow.proto.io import net_from
from blobflow.proto.tensors import STRING
from blobflow.readers.stores.store import picked
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Checked
from blobflow.runtime.system.urls import public_url
from blobflow.runtime.workspace import Workspace
from blobflow.streaming.nets.preprocessing import LABEL_NAMES, image_field, is_encoded
from blobflow.streaming.nets.sources import is_net, write_net
from blobflow.tools.run.score.options import ScoringOptions
from blobflow.workspace.inference import infer
from blobflow.workspace.pipeline import Pipeline, with_arguments

_UNNAMED = re.compile(r"field\d+|arr_\d+")


class Data:
    """The data to score, as a net that reads `fields`. The caller may add operators to the net before `open`."""

    def __init__(self, workspace: Workspace, options: ScoringOptions) -> None:
        self.name, self.workspace = public_url(options.data), workspace
        self._arguments: dict[str, object] = {"on_error": options.on_error} if options.on_error else {}
        self._by_name, self._written = False, None
        self.is_net = is_net(options.data, workspace.sandbox.root)
        if self.is_net:
            self.net = net_from(options.data)
            if [op.type for op in self.net.op].count("CreateReader") != 1 or not self.net.external_output:
                raise NetError(f"{self.name} is a net, so as --data it needs one CreateReader and external_output")
            self._arguments |= {"epochs": 1, "shuffle": 0, "last_batch": "partial"}
            self.net = with_arguments(self.net, {"CreateReader": {**self._arguments, "batch_size": 1}})
            specs = infer(self.net, root=workspace.sandbox.root, allow_urls=workspace.sandbox.urls)
            self.fields = {name: specs[name] for name in picked(self.name, specs, self.net.external_output, "blob")}
        else:
            try:
                written = write_net(options.data, workspace, [], None, self._arguments)
            except Error as error:
                self.reword(error)
                raise
            self._written = written
            self.net, self.fields = written.net, {field.name: field.batched("N") for field in written.fields}
            database: Checked = workspace.blobs[self.net.op[0].output[0]]
            self._by_name = database.format.by_name

    def read_files(self, name: str) -> None:
        """If a field is a table's column of paths, makes it hold the files at them."""
        if self._written:
            self._written.read_files(name)

    def reword(self, error: Error) -> None:
        """Removes an error's place in the net, if that net was generated and so means nothing to the user."""
        if not self.is_net and error.place.startswith('net "'):
            error.place, error.details = "", []

    def open(self, names: Sequence[str], batch_size: int) -> Pipeline:
        net = with_arguments(self.net, {"CreateReader": {"batch_size": batch_size}})
        if self._by_name:  # read only the needed fields, so that the others may be missing or vary
            read = next(op for op in net.op if op.type == "Read")
            declared = next(var for var in net.var if var.name == read.input[0]).field
            for i in reversed(range(len(declared))):
                if read.output[i] not in names:
                    del declared[i], read.output[i]
        net.external_output[:] = names
        return Pipeline(self.workspace, net, names)

    def label(self, options: ScoringOptions, fed: Collection[str] = ()) -> str | None:
        """Returns the label's field: `--label`, or one with a usual name.

        Among unnamed fields it is the last, if that holds one integer and feeds no input.
        """
        if options.label is not None:
            return picked(self.name, self.fields, [options.label])[0]
        single = [name for name, spec in self.fields.items() if _is_single(spec)]
        named = [name for usual in LABEL_NAMES for name in single if name.lower() == usual]
        last = list(self.fields)[-1]
        if not named and fed and _UNNAMED.fullmatch(last) and last in single and last not in fed:
            return last if self.fields[last].dtype.kind in "iu" else None
        return next(iter(named), None)

    def match(self, inputs: Mapping[str, Spec], options: ScoringOptions) -> dict[str, str]:
        """Returns the field for each input: from `--input`, else by name, else the only one that fits."""
        chosen = {}
        for name, field in options.inputs.items():
            if name not in inputs:
                hint = did_you_mean(name, inputs, f"the inputs are {listed(inputs)}")
                raise NetError(f'--input names "{name}", which is not an input that the model needs', hint)
            chosen[name] = picked(self.name, self.fields, [field])[0]
        chosen = {name: name for name in inputs if name in self.fields} | chosen
        left = [name for name in inputs if name not in chosen]
        taken = {*chosen.values(), *options.keep, self.label(options)}
        free = {name: spec for name, spec in self.fields.items() if name not in taken}
        if left and len(free) - len(left) in (0, 1) and all(map(_UNNAMED.fullmatch, free)):
            if len(free) == len(left) or _is_single(free[list(free)[-1]]):
                chosen |= dict(zip(left, free, strict=False))
        elif len(left) == 1 and (field := _only_choice(free, inputs[left[0]], options)):
            chosen[left[0]] = field
        for name in (name for name in left if name not in chosen):
            error = NetError(
                f'cannot tell which field of {self.name} feeds the input "{name}" ({inputs[name]})',
                f"say so with --input {name}=FIELD, or give it one value for all records with --feed",
            )
            error.details = [f"{field}: {spec}" for field, spec in self.fields.items()]
            raise error
        return {name: chosen[name] for name in inputs}


def _is_single(spec: Spec) -> bool:
    return spec.is_known and not spec.ragged and not spec.lod_level and all(dim == 1 for dim in spec.shape[1:])


def _only_choice(fields: Mapping[str, Spec], wanted: Spec, options: ScoringOptions) -> str:
    takes_images = options.image or options.size or len(wanted.shape or "NCHW") == 4
    if len(fields) > 1 and takes_images:
        with contextlib.suppress(NetError):
            return image_field(fields, None, True)
    usable = [
        name
        for name, spec in fields.items()
        if (spec.dtype == STRING) == (wanted.dtype == STRING) or (takes_images and is_encoded(spec, True))
    ]
    return next(iter(fields)) if len(fields) == 1 else usable[0] if len(usable) == 1 else ""
