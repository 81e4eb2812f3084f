"""Reading a pickle as plain data. Nothing that it names is imported or called: a call is only written down.

The standard unpickler cannot do this safely. Even with every class replaced, a few bytes make it reserve gigabytes or
overflow the C stack, and it takes some classes from a registry that the whole process shares.
"""

import pickletools
from typing import Any, NamedTuple

from .files import BoundedStream, PastLimit

OPCODE_LIMIT = 4_000_000  # a tensor takes about 30, and one of a single byte can make an object
_VALUES = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT", "NONE"),
    *("STRING", "BINSTRING", "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}
_TUPLE_SIZES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_PUTS = {"PUT", "BINPUT", "LONG_BINPUT"}
_GETS = {"GET", "BINGET", "LONG_BINGET"}


class BadPickle(ValueError):
    """The bytes are no pickle."""


class Global(NamedTuple):
    """A class or a function that the pickle names."""

    module: str
    name: str


class Persistent:
    """A reference to data outside the pickle, which is how PyTorch names a storage."""

    def __init__(self, key: Any) -> None:
        self.key = key


class Built:
    """What a call would return. A dict or a list is one too, with no ``maker``, since a subclass is filled alike."""

    __slots__ = ("arguments", "items", "maker", "state")

    def __init__(self, maker: Any = None, arguments: Any = ()) -> None:
        self.maker = maker
        self.arguments = arguments
        self.items: dict[str, Any] = {}  # by key, or by position in a list
        self.state: Any = None

    def extend(self, values: list[Any]) -> "Built":
        for value in values:
            self.items[str(len(self.items))] = value
        return self

    def update(self, pairs: list[Any]) -> "Built":
        for key, value in zip(pairs[::2], pairs[1::2], strict=True):
            # Any other key is known by its position: to hash a nested tuple can take for ever.
            is_plain = isinstance(key, str) or (isinstance(key, int) and abs(key) < 2**63)
            self.items[str(key) if is_plain else f"#{len(self.items)}"] = value
        return self


class Pickle(NamedTuple):
    root: Any
    references: list[Persistent]
    is_list: bool  # whether the root is a plain list or tuple


def read_pickle(stream: BoundedStream) -> Pickle:
    """Read one pickle, and leave the stream at its end. Raises BadPickle, PastEnd or PastLimit."""
    machine = _Machine()
    try:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):  # type: ignore[arg-type]
            if count > OPCODE_LIMIT:
                raise PastLimit
            machine.step(opcode.name, argument)
        root = machine.stack.pop()
    except (ValueError, LookupError, AttributeError, DeprecationWarning) as error:
        problem = str(error) if isinstance(error, ValueError) else "an opcode does not fit what comes before it"
        raise BadPickle(problem) from None
    return Pickle(root, machine.references, type(root) is tuple or root is machine.first_list)


class _Machine:
    """The stack machine of the pickle format."""

    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.references: list[Persistent] = []
        self.first_list: object = object()
        self._below: list[list[Any]] = []  # the stacks that marks have set aside
        self._memo: dict[int, Any] = {}

    def step(self, opcode: str, argument: Any) -> None:
        stack = self.stack
        if opcode in _VALUES:
            stack.append(argument)
        elif opcode in _PUTS:
            self._memo[argument] = stack[-1]
        elif opcode in _GETS:
            stack.append(self._memo[argument])
        elif opcode == "MEMOIZE":
            self._memo[len(self._memo)] = stack[-1]
        elif opcode == "MARK":
            self._below.append(stack)
            self.stack = []
        elif opcode not in ("PROTO", "FRAME", "STOP", "READONLY_BUFFER") and not self._changed(opcode):
            made = self._made(opcode, argument)
            self.stack.append(made)

    def _marked(self) -> list[Any]:
        values, self.stack = self.stack, self._below.pop()
        return values

    def _last(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _changed(self, opcode: str) -> bool:
        """Obey an opcode that makes no new value. Returns False for any other."""
        if opcode in ("SETITEM", "SETITEMS"):
            pairs = self._last(2) if opcode == "SETITEM" else self._marked()
            self.stack[-1].update(pairs)
        elif opcode in ("APPEND", "APPENDS", "ADDITEMS"):
            values = self._last(1) if opcode == "APPEND" else self._marked()
            Built.extend(self.stack[-1], values)
        elif opcode == "BUILD":
            state = self.stack.pop()
            self.stack[-1].state = state
        elif opcode == "POP" and self.stack:
            self.stack.pop()
        elif opcode in ("POP", "POP_MARK"):
            self._marked()
        else:
            return False
        return True

    def _made(self, opcode: str, argument: Any) -> Any:
        """The value that the opcode pushes."""
        if opcode in _TUPLE_SIZES:
            return tuple(self._last(_TUPLE_SIZES[opcode]))
        match opcode:
            case "TUPLE" | "FROZENSET":
                return tuple(self._marked())
            case "REDUCE" | "NEWOBJ":
                return Built(*self._last(2))
            case "NEWTRUE" | "NEWFALSE":
                return opcode == "NEWTRUE"
            case "BINPERSID" | "PERSID":
                self.references.append(Persistent(self.stack.pop() if opcode == "BINPERSID" else argument))
                return self.references[-1]
            case "GLOBAL":
                return Global(*argument.partition(" ")[::2])
            case "STACK_GLOBAL":
                module, name = self._last(2)
                if not (isinstance(module, str) and isinstance(name, str)):
                    raise ValueError("the name of a class is not text")
                return Global(module, name)
            case "EMPTY_LIST" | "LIST":
                made = Built().extend(self._marked() if opcode == "LIST" else [])
                if not self.stack and not self._below:
                    self.first_list = made
                return made
            case "DICT":
                return Built().update(self._marked())
            case "EMPTY_DICT" | "EMPTY_SET":
                return Built()
            case "NEWOBJ_EX":
                return Built(*self._last(3)[:2])
            case "INST" | "OBJ":
                return Built(Global("", ""), tuple(self._marked()))
            case "DUP":
                return self.stack[-1]
        return Global("", "")  # a class from the registry of extensions, or a buffer from outside
