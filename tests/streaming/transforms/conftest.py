from support.images import cuda_as_plain_cpp as cuda_as_plain_cpp
