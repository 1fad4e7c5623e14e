"""What the operator modules import."""

from typing import ClassVar

from blobflow.runtime.operator import Operator


class Caffe2Operator(Operator):
    """An operator that Caffe2 has. Arguments that it does not know are an error only where they look like one."""

    from_caffe2: ClassVar[bool] = True
