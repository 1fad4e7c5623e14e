"""What this package's operators share."""

from blobflow.runtime.gradient import refuses
from blobflow.runtime.operator import Operator


class ForInference(Operator):
    from_caffe2 = False
    gradient = refuses("it is implemented for inference only")
