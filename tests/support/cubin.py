"""What a cubin records about a kernel's parameters."""

import struct

_SIZED = 4  # the format of an attribute whose value follows it; any other is four bytes in all
_KPARAM_INFO = 0x17
_LARGE_KPARAM_INFO = 0x45  # takes its place where the parameters have over 4 KiB


def sections(cubin):
    """The contents of each section of a 64-bit ELF file, by name."""
    (table,) = struct.unpack_from("<Q", cubin, 0x28)
    entry_size, count, names_index = struct.unpack_from("<HHH", cubin, 0x3A)
    headers = [struct.unpack_from("<I20xQQ", cubin, table + index * entry_size) for index in range(count)]
    names = cubin[headers[names_index][1] :]
    return {names[name : names.index(0, name)]: cubin[offset : offset + size] for name, offset, size in headers}


def parameters(binary):
    """The offset and size of each of a kernel's parameters, in order."""
    info = sections(binary.cubin)[b".nv.info." + binary.symbol]
    found = {}
    position = 0
    while position < len(info):
        format, attribute, length = struct.unpack_from("<BBH", info, position)
        position += 4
        if attribute == _KPARAM_INFO:
            ordinal, offset, flags = struct.unpack_from("<4xHHI", info, position)
            found[ordinal] = (offset, flags >> 18)
        if attribute == _LARGE_KPARAM_INFO:
            ordinal, offset, size = struct.unpack_from("<4xHHH", info, position)
            found[ordinal] = (offset, size)
        if format == _SIZED:
            position += length
    ordered = [found[ordinal] for ordinal in range(len(found))]
    return [(offset - ordered[0][0], size) for offset, size in ordered]  # padding aligns a leading tensor map
