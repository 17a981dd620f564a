"""Executes Ethos-U55 and Ethos-U65 command streams over memory.

It shares no arithmetic with qjax's operators, which is why its agreement with them means something.
"""

from qjax.emulator.program import Observer, Program, decode
from qjax.emulator.stream import NotEmulated, StreamError, read_payload

__all__ = ["NotEmulated", "Observer", "Program", "StreamError", "decode", "read_payload"]
