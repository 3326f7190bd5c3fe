"""Empties the parts of ICU's data library that dalle2 never reads. They would be a fifth of the wheel.

dalle2 uses ICU for character sets, normalization, character properties and regular expressions, in the root locale.
The rest is data about locales: collation, dates, units, currencies, the names of places, and word lists.
"""

import io
import itertools
import re
import struct

from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

# Converters, normalization forms and character properties; then the rules that \X and \b of a regular expression use.
KEPT = re.compile(r"[^/]*\.(cnv|nrm|icu)|(root|pool|res_index)\.res|brkitr/[^/]*\.(brk|res)")


def data_offset(library: bytes) -> int:
    """Where in the file the one symbol of the library, such as icudt78_dat, starts."""
    elf = ELFFile(io.BytesIO(library))
    table = elf.get_section_by_name(".dynsym")
    assert isinstance(table, SymbolTableSection)
    (symbol,) = (symbol for symbol in table.iter_symbols() if re.fullmatch(r"icudt\d+_dat", symbol.name))
    return int(next(elf.address_offsets(symbol["st_value"])))


def without_locales(library: bytes) -> bytes:
    """Fills the other items with zeros, which compress to nothing. ICU reports such an item as invalid.

    The data is a header, whose first field is its size, and then a table of contents: a count, and for each item the
    offsets of its name and of its bytes from the table's start. The items lie in the table's order.
    """
    start = data_offset(library)
    table = start + struct.unpack_from("<H", library, start)[0]
    (count,) = struct.unpack_from("<I", library, table)
    entries = [struct.unpack_from("<II", library, table + 4 + 8 * index) for index in range(count)]
    result = bytearray(library)
    # The table does not give the end of the last item, so that item stays.
    for (name_offset, begin), (_, end) in itertools.pairwise(entries):
        name = library[table + name_offset : library.index(b"\0", table + name_offset)].decode()
        if not KEPT.fullmatch(name.partition("/")[2]):
            result[table + begin : table + end] = bytes(end - begin)
    return bytes(result)
