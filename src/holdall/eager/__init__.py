"""Running ops at once, and recording them for gradients."""

from holdall.eager.interpreter import EagerInterpreter
from holdall.ops.interpreter import set_default

set_default(EagerInterpreter())
