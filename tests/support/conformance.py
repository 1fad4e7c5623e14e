"""Cases recorded from real Caffe2; see tests/data/README.md."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import blobflow as bf

DATA = Path(__file__).parent.parent / "data" / "caffe2"
# Third-party nets, which are not part of the repository.
PUBLIC = Path(__file__).parent.parent.parent.parent / "shared" / "public" / "caffe2"


def unpacked(dtype, shape, data):
    """An array that was recorded in hexadecimal."""
    return np.frombuffer(bytes.fromhex(data), dtype).reshape(shape)


@dataclass
class Recorded:
    net: bf.NetDef
    init_net: bf.NetDef | None
    seeded: dict
    inputs: dict
    outputs: dict
    meta: dict

    @classmethod
    def load(cls, path):
        with np.load(path) as file:
            arrays = dict(file)
        meta = json.loads(arrays["meta"].tobytes())
        rng = np.random.RandomState(meta.get("seed", 0))
        return cls(
            bf.load_net(arrays["net"].tobytes()),
            bf.load_net(arrays["init_net"].tobytes()) if "init_net" in arrays else None,
            {
                name: (rng.standard_normal(blob["shape"]) * blob["std"] + blob["mean"]).astype(np.float32)
                for name, blob in sorted(meta.get("seeded", {}).items())
            },
            {key[3:]: value for key, value in arrays.items() if key.startswith("in/")},
            {key[4:]: value for key, value in arrays.items() if key.startswith("out/")},
            meta,
        )

    def prepare(self, ws):
        for name, value in self.seeded.items():
            ws.feed(name, value)
        if self.init_net is not None:
            ws.run(self.init_net)
        for name, value in self.inputs.items():
            ws.feed(name, value)

    def assert_matches(self, results):
        for name, want in self.outputs.items():
            got = results[name]
            assert (got.shape, got.dtype) == (want.shape, want.dtype), name
            if want.dtype.kind == "f":
                np.testing.assert_allclose(got, want, rtol=self.meta["rtol"], atol=self.meta["atol"], err_msg=name)
            else:
                np.testing.assert_array_equal(got, want, err_msg=name)
