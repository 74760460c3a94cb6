"""Structs, enums and constants that Python and kernels share. Each is described once, here or beside its kernel.

    class Buffer(Struct):
        values: Annotated[int, Pointer("float")]
        width: I32

is a `ctypes` structure, and `header` writes its declaration for C and CUDA C++. The header asserts every size and
offset, so a compiler that lays a struct out otherwise fails the build. `vulkan/compiler.py` writes the same for Slang.
"""

import ctypes
import inspect
from collections.abc import Iterable, Iterator, Mapping
from enum import IntEnum
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple, get_args, get_origin


class CType(NamedTuple):
    """A field's type in C, and in `ctypes`."""

    name: str
    ctype: Any
    suffix: str = ""  # what follows the field's name: an array's length
    struct: "type[Struct] | None" = None  # which must be declared first


class Pointer(NamedTuple):
    """Marks an address, in whichever memory the kernel reads."""

    to: str


class Length(NamedTuple):
    """Marks an array, as in `Annotated[tuple[Buffer, ...], Length(4)]`. Items that are not given are zero."""

    items: int


Bool = Annotated[bool, CType("bool", ctypes.c_bool)]
I32 = Annotated[int, CType("int", ctypes.c_int32)]
U32 = Annotated[int, CType("unsigned", ctypes.c_uint32)]
U64 = Annotated[int, CType("unsigned long long", ctypes.c_uint64)]
Float = Annotated[float, CType("float", ctypes.c_float)]


def _c_type(annotation: Any) -> CType:
    if get_origin(annotation) is not Annotated:
        if issubclass(annotation, IntEnum):
            return CType("int", ctypes.c_int32)
        return CType(annotation.__name__, annotation, struct=annotation)
    python_type, mark = get_args(annotation)
    if isinstance(mark, Pointer):
        return CType(f"{mark.to}*", ctypes.c_void_p)
    if isinstance(mark, Length):
        item = _c_type(get_args(python_type)[0])
        return item._replace(ctype=item.ctype * mark.items, suffix=f"[{mark.items}]{item.suffix}")
    return mark


if TYPE_CHECKING:
    from _ctypes import _PyCStructType as _StructureType
else:
    _StructureType = type(ctypes.Structure)


class _StructType(_StructureType):
    def __new__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> Any:
        # Without slots, a misspelt keyword would become an attribute and leave its field zero.
        return super().__new__(cls, name, bases, namespace | {"__slots__": ()})

    def __init__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> None:
        super().__init__(name, bases, namespace)
        if ctypes.Structure not in bases:
            cls.c_types = {field: _c_type(kind) for field, kind in inspect.get_annotations(cls).items()}
            cls._fields_ = [(field, kind.ctype) for field, kind in cls.c_types.items()]


class Struct(ctypes.Structure, metaclass=_StructType):
    """A C struct whose fields are its class's annotations. A field that is not given is zero."""

    c_types: ClassVar[dict[str, CType]]
    alignment: ClassVar[int | None] = None  # in bytes, of a struct that kernels load in wide accesses


# NVRTC 13.0 has neither `offsetof` nor its builtin.
_OFFSET_OF = {"c": "__builtin_offsetof({}, {})", "cuda": "__INTADDR__(&(({}*)0)->{})"}


def header(
    structs: Iterable[type[Struct]],
    enums: Iterable[type[IntEnum]] = (),
    constants: Mapping[str, int] | None = None,
    language: Literal["c", "cuda"] = "c",
) -> str:
    """The text of a header. A struct's members are declared before it, and each struct once."""
    lines = ["// Generated from the structs, enums and constants in Python. See backends/abi.py.", "#pragma once"]
    if language == "c":
        lines += ["#include <assert.h>", "#include <stdbool.h>"]
    for name, value in (constants or {}).items():
        lines.append(f"#define {name} {value}{'ull' if value >= 1 << 31 else ''}")
    for enum in enums:
        members = ", ".join(f"{member.name} = {member.value}" for member in enum)
        lines.append(f"enum {enum.__name__} {{ {members} }};")
    for struct in in_order(structs):
        lines += _declaration(struct, _OFFSET_OF[language])
    return "\n".join(lines) + "\n"


def in_order(structs: Iterable[type[Struct]]) -> list[type[Struct]]:
    """The structs and their members, each once and before any that holds it."""
    return list(dict.fromkeys(each for root in structs for each in _members_first(root)))


def _members_first(struct: type[Struct]) -> Iterator[type[Struct]]:
    for kind in struct.c_types.values():
        if kind.struct:
            yield from _members_first(kind.struct)
    yield struct


def _declaration(struct: type[Struct], offset_of: str) -> Iterator[str]:
    name = struct.__name__
    aligned = f"__attribute__((aligned({struct.alignment}))) " if struct.alignment else ""
    yield f"typedef struct {aligned}{name} {{"
    for field, kind in struct.c_types.items():
        yield f"    {kind.name} {field}{kind.suffix};"
    yield f"}} {name};"
    yield f'static_assert(sizeof({name}) == {ctypes.sizeof(struct)}, "the size of {name}");'
    for field in struct.c_types:
        offset = getattr(struct, field).offset
        yield f'static_assert({offset_of.format(name, field)} == {offset}, "the offset of {name}.{field}");'
