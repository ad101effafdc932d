"""Renaming the symbols of an object file, which is 64-bit, little-endian ELF on every machine that we build for."""

import struct
from collections.abc import Callable
from typing import Final, NamedTuple

from loopwright_runtime.errors import ArtifactError

_MAGIC: Final = b"\x7fELF\x02\x01"
_SECTION_TABLE: Final = struct.Struct("<40xQ12xH")
"""In the file's header: where the sections' headers are, and how many."""
_SECTION: Final = struct.Struct("<IIQQQQIIQQ")
_SYMBOL_TABLE: Final = 2
_SYMBOL_NAME: Final = struct.Struct("<I")


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    """For a symbol table, the section that has its names."""
    info: int
    """For a symbol table, the first symbol that is not local."""
    alignment: int
    entry_size: int


def with_global_names(object_code: bytes, rename: Callable[[bytes], bytes]) -> bytes:
    """A longer copy of the table of names goes to the end of the file, so nothing else moves."""
    try:
        if not object_code.startswith(_MAGIC):
            raise ValueError("it has another magic number")
        start, count = _SECTION_TABLE.unpack_from(object_code)
        places = [start + index * _SECTION.size for index in range(count)]
        sections = [_Section(*_SECTION.unpack_from(object_code, place)) for place in places]
        (symbols,) = (section for section in sections if section.kind == _SYMBOL_TABLE)
        table = sections[symbols.link]

        code, names = bytearray(object_code), object_code[table.offset : table.offset + table.size]
        for place in range(symbols.offset, symbols.offset + symbols.size, symbols.entry_size)[symbols.info :]:
            (first,) = _SYMBOL_NAME.unpack_from(code, place)
            _SYMBOL_NAME.pack_into(code, place, len(names))
            names += rename(names[first : names.index(0, first)]) + b"\0"
        _SECTION.pack_into(code, places[symbols.link], *table._replace(offset=len(code), size=len(names)))
    except (IndexError, ValueError, struct.error) as error:
        raise ArtifactError(f"the artifact's kernel.o is no ELF object: {error}") from None
    return bytes(code + names)
