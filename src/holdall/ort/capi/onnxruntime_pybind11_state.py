"""Holdall's errors under the names by which callers of ONNX Runtime catch them."""

from holdall.base.errors import HoldallError, InputError, ModelError

InvalidArgument = InputError
InvalidGraph = InvalidProtobuf = NoSuchFile = ModelError
Fail = RuntimeException = HoldallError
