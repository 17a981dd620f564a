"""Executes the command streams of Ethos-U55, U65 and U85 over memory.

`u55/` and `u85/` decode each family's registers and weights into the steps of `datapath/`, which has the
arithmetic. It shares none with qjax's operators, which is why its agreement with them means something.
"""

from qjax.emulator.program import Observer, Program, decode
from qjax.emulator.stream import NotEmulated, StreamError, read_payload

__all__ = ["NotEmulated", "Observer", "Program", "StreamError", "decode", "read_payload"]
