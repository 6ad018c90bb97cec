"""A file of `pickle.dump`. Its values cannot be read, but its end can be missed."""

import os
import pickletools
from typing import BinaryIO

from mendrun.checkpoints.formats.reading import Region

_STARTS = tuple(bytes([0x80, protocol]) for protocol in (2, 3, 4, 5))
_STOP = b"."
_ARGUMENTS = {opcode.code.encode("latin-1"): opcode.arg for opcode in pickletools.opcodes}
_LENGTH_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_MOST_INSTRUCTIONS = 2_000_000
_MOST_LINE_BYTES = 4096


def is_cut_short(file: Region) -> bool:
    """Whether it is a pickle whose instructions run past the end of the file."""
    if not file.head(2).startswith(_STARTS):
        return False
    # joblib puts raw arrays between the instructions, so only its last byte tells.
    if b"joblib.numpy_pickle" in file.head(1 << 20):
        return file.part(file.size - 1, 1).read() != _STOP
    with open(file.fd, "rb", closefd=False) as stream:
        stream.seek(0)
        for _ in range(_MOST_INSTRUCTIONS):
            code = stream.read(1)
            if code == _STOP or code not in _ARGUMENTS:
                return not code
            size = _argument_size(stream, _ARGUMENTS[code])
            if stream.tell() + size > file.size:
                return True
            stream.seek(size, os.SEEK_CUR)
    return False


def _argument_size(stream: BinaryIO, argument: pickletools.ArgumentDescriptor | None) -> int:
    """The bytes that are left of it, once its length or its lines have been read."""
    if argument is None:
        return 0
    if argument.n in _LENGTH_BYTES:
        return int.from_bytes(stream.read(_LENGTH_BYTES[argument.n]), "little")
    if argument.n != pickletools.UP_TO_NEWLINE:
        return argument.n
    for _ in range(2 if argument.name.endswith("pair") else 1):
        stream.readline(_MOST_LINE_BYTES)
    return 0
