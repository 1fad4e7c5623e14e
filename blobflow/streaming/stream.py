"""`bf.stream`: checks the keywords, and opens a data set or a net as a `Stream`."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from blobflow.proto.errors import NetError, did_you_mean
from blobflow.proto.files import PathLike
from blobflow.readers.processes.pool import opening_pool
from blobflow.runtime.op.arguments import parameters
from blobflow.runtime.op.registry import find
from blobflow.runtime.system.urls import given_urls, urls_in
from blobflow.runtime.workspace import Workspace
from blobflow.streaming.dataloader_workers import pool_for
from blobflow.streaming.iteration import Stream as Stream
from blobflow.streaming.mixing import Mix
from blobflow.streaming.nets.padding import pad_values
from blobflow.streaming.nets.prepare import StreamOptions, prepare
from blobflow.streaming.nets.preprocessing import KEYWORDS
from blobflow.streaming.nets.sources import FieldLike
from blobflow.streaming.sharding import Unstated, check_shard

# Hints for users who pass DataLoader's keywords.
_DATALOADER_HINTS = {
    "num_workers": "leave it out, or set processes= for your own Python",
    "persistent_workers": "leave it out",
    "prefetch_factor": "leave it out, or set prefetch=",
    "pin_memory": 'give device="gpu", and batches arrive there',
    "drop_last": 'write last_batch="drop"',
    "sampler": 'use indices=, weights= or shard="auto"',
    "generator": "use seed=",
    "collate_fn": "pad= makes samples of different sizes dense, and map= changes each record",
}


def stream(
    source: Any,
    device: object = None,
    *,
    fields: Sequence[FieldLike] | None = None,
    indices: Any = None,
    weights: Any = None,
    pad: Mapping[str, Any] | Sequence[str] | None = None,
    shard: object = Unstated,
    output: str | None = None,
    db: PathLike | None = None,
    db_type: str | None = None,
    feeds: Mapping[str, Any] | None = None,
    root: PathLike = ".",
    allow_urls: str | Sequence[str] = (),
    workspace: Workspace | None = None,
    processes: int | None = None,
    timeout: float | None = None,
    **keywords: Any,
) -> Stream:
    """Opens a data set or a net as an iterable of batches, each a dict of arrays by name.

    Parameters
    ----------
    source : path, list of paths, dict, data set object, Net or NetDef
        A data set: the path, URL, glob or list of its files, a folder of images, a dict of arrays with a row for each
        record, a pandas, Arrow or Hugging Face table, an object with `__len__` and `__getitem__`, a generator
        function, an IterableDataset, or a `bf.mix`. Batches then hold its fields. Or a net that reads data, or the path
        of one. Batches then hold the net's `external_output`.
    device : {"cpu", "gpu", "gpu:N", "auto"}, optional
        Where batches arrive: as NumPy arrays on the CPU, and CuPy arrays on a GPU. "auto" takes a GPU if there is
        one. By default the net's device options decide, and a data set stays on the CPU.
    fields : list of str or dict, optional
        The fields or blobs to put in a batch. `_source` adds each record's origin, `_index` its number, and
        `_valid` a mask that is False for padding. A dict also declares a data set's field, as in
        `{"name": "tokens", "dtype": "int64", "dims": [-1], "default": 0}`.
    indices : array of int or bool, optional
        The records of an epoch, as numbers, which may repeat, or as a mask.
    weights : array of float, optional
        A sampling weight for each record, or for each entry of `indices`. Records are drawn with replacement.
    pad : dict, optional
        A value for each ragged field to make dense, as in `{"ids": 0}`. Samples are padded at their end to the batch's
        longest, and a bool `ids_mask` is True where they have values.
    shard : "auto" or None, optional
        "auto" gives each process of a distributed job, and each DataLoader worker, its own part of the data. With
        None each reads all of it. In such a job, leaving the choice out is an error.
    output : {"numpy", "torch"}, optional
        "torch" gives tensors that share the batch's memory, with labels converted to int64.
    db : path, optional
        Replaces the path in the net's CreateDB.
    db_type : str, optional
        The data set's format, such as "lmdb" or "tfrecord". By default it is detected.
    feeds : dict, optional
        Values for blobs that the net reads but does not compute.
    root : path, default "."
        The folder where the data set's and the net's relative paths start.
    allow_urls : str or list of str, optional
        The prefixes of the URLs that a net may read, such as "s3://bucket/". A URL in `source` or `db` needs none.
    workspace : Workspace, optional
        Runs the net in this workspace, on its device. By default the stream makes one, and closes it at the end.
    processes : int, optional
        Runs your Python (`__getitem__`, `map`, unknown transforms) in so many processes, or with 0 in the caller.
        The global generators of `random`, NumPy and PyTorch are then seeded for each record.
    timeout : float, default 600
        With `processes`: the seconds after which a record counts as hung, and is an error.
    **keywords
        The reader and image keywords below. Reader keywords override the arguments of a net's CreateReader.

    Returns
    -------
    Stream
        Loop over it once for each epoch. Close it, or use it in a `with` block, to end its threads.

    Other Parameters
    ----------------
    batch_size : int, default 64
        The records in a batch. 0 gives single records, with no batch dimension.
    shuffle : bool or "blocks", default False
        Reads each epoch in a new order. "blocks" shuffles blocks of records, for data larger than memory.
    seed : int, default 0
        Decides the order and the random augmentations. All shards need the same seed.
    epochs : int, default 1
        The passes over the data that one `for` loop makes. 0 is endless.
    last_batch : {"partial", "even", "drop", "pad"}, default "partial"
        "partial" ends an epoch with a short batch. "even", the default in a distributed job, also gives all shards
        equally many batches. "drop" leaves the short batch out, and "pad" fills it and adds `_valid`.
    num_shards, shard_id : int, default 1 and 0
        Splits each epoch into `num_shards` parts and reads one of them, in place of `shard="auto"`.
    on_error : {"raise", "skip"}, default "raise"
        "skip" leaves out bad records, up to 1% of the data set or 10, and lists them in `Stream.skipped`.
    prefetch : int, optional
        The most batches to read ahead. By default their size decides.
    threads : int, optional
        The worker threads, by default one for each core, up to 16. An object's `__getitem__` is called by one
        thread at a time unless this is set.
    cache : {0, 1, "cpu", "gpu"}, default 0
        Keeps parsed or decoded records in memory for later epochs. 1 keeps them on the device that uses them.
    cache_mb : int, optional
        The cache's budget in MiB, by default half of the free memory.
    block_size, window_blocks : int, optional
        For `shuffle="blocks"`: the records in a block (up to 1 MiB of them), and the blocks shuffled together (256).
    buffer_size : int, default 4096
        For a generator or a queue: the records that a shuffle draws from, and that are sorted into buckets together.
    buffer_mb : int, default 256
        For a table: the MiB of decoded rows to keep in memory. A larger table is shuffled by row groups.
    bucket : str, optional
        A field. Each batch then has records in which it is of like length, so that little is padding.
    max_tokens : int, optional
        The most elements of that field in a batch, once it is padded. The number of records then varies, up to
        `batch_size` if that is given.
    image : {"train", "eval", "decode"}, optional
        "train" takes a random resized crop, flips it at random and normalises it. "eval" resizes the shorter side,
        crops the centre and normalises. Both give float32 NCHW. "decode" gives a ragged batch of HWC images.
    transform : callable, or list or dict of callables, optional
        In place of `image`: a torchvision or timm transform, applied to the image field as if to a PIL image. Steps of
        known types become operators, and any other runs as Python. Several transforms give several views of each
        image, under the dict's keys, or as `image0`, `image1`, ...
    size : int or (height, width), default 224
        The size of the images that "train" and "eval" give.
    resize : int, optional
        For "eval": the shorter side before the crop. By default it is `size` times 256 / 224.
    mean, std : float or sequence of float, optional
        The normalisation of each channel, for pixels from 0 to 1. The defaults are ImageNet's.
    color : {"rgb", "bgr", "gray", "unchanged"}, default "rgb"
        The channels to decode to. "unchanged" keeps the file's own, and needs `image="decode"`.
    interpolation : {"nearest", "bilinear", "bicubic"}, default "bilinear"
        How "train" and "eval" resize.
    dtype : {"float32", "float16", "bfloat16", "uint8", "uint16"}, optional
        The dtype of the pixels. "train" and "eval" give float32 by default, and do not normalise uint8. "decode" gives
        uint8 by default, and takes uint16 and float32.
    layout : {"CHW", "HWC"}, default "CHW"
        The order of the axes of the images that "train" and "eval" give.
    image_field : str, optional
        The field that holds the images. By default it is the one named "image", "jpg" or the like, or else the only
        one that could hold images. A table's column of text holds their paths, which start at the table's folder.
    mask_field : str, optional
        A field of masks, which follow the image's crop, resize and flip by nearest neighbour.
    box_field : str, optional
        A field of boxes, as rows of x1, y1, x2, y2 in pixels, which follow the image too. They are clipped to it, and
        keep their rows.
    adjust_orientation : bool, default True
        Turns each image file as its EXIF says, which torchvision's ImageFolder does not.
    max_pixels : int, default 134217728
        An image file that claims more pixels is a bad record.
    map : callable, optional
        `map(sample, rng)` is called for each record, after `image` or `transform`, with a dict of its fields and a
        NumPy random generator. It returns the dict to use in the record's place.

    Examples
    --------
    >>> data = {"x": np.zeros((5, 3), np.float32), "label": np.arange(5)}
    >>> with bf.stream(data, batch_size=2) as batches:
    ...     for batch in batches:
    ...         print(batch["x"].shape, batch["label"])
    (2, 3) [0 1]
    (2, 3) [2 3]
    (1, 3) [4]

    A folder of images, with a subfolder for each class:

    >>> import os, PIL.Image
    >>> for name in ("cat", "dog"):
    ...     os.makedirs(f"photos/{name}")
    ...     PIL.Image.new("RGB", (64, 48)).save(f"photos/{name}/0.jpg")
    >>> with bf.stream("photos", image="train", size=32, shuffle=True) as batches:
    ...     print(batches.classes, [batch["image"].shape for batch in batches])
    ['cat', 'dog'] [(2, 3, 32, 32)]
    """
    known = [*parameters(find("CreateReader")), *KEYWORDS]
    for name in keywords.keys() - known:
        own_keywords = inspect.signature(stream).parameters
        hint = _DATALOADER_HINTS.get(name) or did_you_mean(name, [*known, *own_keywords])
        raise NetError(f'stream() has no keyword "{name}"', hint)
    if workspace is not None and device is not None:
        raise NetError("a workspace has its own device, so give only one of the two")
    if not isinstance(bucket := keywords.get("bucket"), str | None):
        raise NetError(f"bucket= takes the name of one field, not {bucket!r}", 'write bucket="ids"')
    check_shard(shard, keywords)
    options = {name: value for name in KEYWORDS if (value := keywords.pop(name, None)) is not None}
    pool = pool_for(processes, timeout, keywords)
    own = workspace or Workspace(device, root)
    earlier_pool = opening_pool.set(pool)
    try:
        named = urls_in(*source.data_sets() if isinstance(source, Mix) else [source], db)
        own.sandbox = own.sandbox.allowing(allow_urls).allowing([*named, *given_urls(source)])
        for name, value in (feeds or {}).items():
            own.feed(name, value)
        stream_options = StreamOptions(
            fields, keywords, (indices, weights), options, pad_values(pad), shard, db, db_type
        )
        prepared = prepare(source, own, stream_options)
        return Stream(own, prepared, output, workspace is None, pool)
    except BaseException:
        if workspace is None:
            own.close()
        if pool:
            pool.close()
        raise
    finally:
        opening_pool.reset(earlier_pool)
