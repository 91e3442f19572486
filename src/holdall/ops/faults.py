"""The errors for data that a kernel refuses."""

from holdall import _native
from holdall.base.errors import DivergedError, HoldallError, InputError

GRADIENT_NORM = "gradient_norm"  # The scope of a check that is not on the loss.
OPERANDS = "first_operands"  # And of one on what the first layers take from the batch.


def fault_error(where: str, kind: _native.Fault, value: int, limit: int) -> HoldallError:
    if kind == _native.Fault.NOT_FINITE:
        what = "gradient" if GRADIENT_NORM in where or OPERANDS in where else "loss"
        return DivergedError(
            f"the {what} is not finite, so this step changed no weight; lower the learning rate or check the data"
        )
    if kind == _native.Fault.LABEL_OUT_OF_RANGE:
        return InputError(
            f"label {value} is out of range: there are {limit} classes, numbered from 0 (-100 is ignored)"
        )
    return InputError(
        f"index {value} is out of range at {where!r}, which has {limit} rows; check the feed's values and its length"
    )
