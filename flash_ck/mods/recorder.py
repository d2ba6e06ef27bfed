"""Writes down what PyTorch is asked to do with stand-in tensors, in code that torch.compile can inline."""

import functools
import numbers
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value
from torch.overrides import TorchFunctionMode

from flash_ck.mods import dynamo, program, vectors
from flash_ck.mods.operations import IN_PLACE
from flash_ck.mods.program import DTYPES
from flash_ck.mods.unroller import TOO_LONG, are_single_positions, elements_of, for_each_axis, shape_of

_QUESTIONS = ("get", "len", "hash", "dim", "size", "numel", "is_floating_point")
_CONVERSIONS = ("__bool__", "__int__", "__index__", "__float__", "item", "tolist")
_IN_ERRORS = {"load": "indexing", "getitem": "indexing", "score_mod": "its result", "mask_mod": "its result"}
_META = torch.device("meta")
_UNROLLED = "unrolled"


class Extreme(NamedTuple):
    """What `max` and `min` give along an axis."""

    values: Tensor
    indices: Tensor


class ModTooLong(ValueError):
    """A function that would take minutes to compile."""


def too_long(function: str, problem: str) -> ValueError:
    return ModTooLong(f"{function} {problem}; work out its values ahead, and look them up in a tensor")


@functools.lru_cache(maxsize=4096)
def _cached_outcome(step: str) -> str:
    try:
        return _UNROLLED if vectors.needs_unrolling(step) else program.letter_of(step)
    except ValueError as error:
        return str(error)


@torch.compiler.assume_constant_result
def outcome_of(step: str) -> str:
    """The letter of the kind that a step gives; or `_UNROLLED`; or why it is refused."""
    return _cached_outcome(step)


@torch.compiler.assume_constant_result
def _unrolled(place: int, step: str) -> str:
    return vectors.unrolled(place, step)


@torch.compiler.assume_constant_result
def name_of(function: Any) -> str:
    name = function.__name__
    if name == "where" and function is not torch.where:
        return "where_method"
    return name[2:-2] if name.startswith("__") and name not in _CONVERSIONS else name.removeprefix("special_")


def _is_meta(x: Any) -> bool:
    return isinstance(x, torch.device) and x.type == "meta"


class Recorder(TorchFunctionMode):
    """Stand-ins are meta tensors, so that one which got past the recorder is never mistaken for data."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.has_data = device, device != _META
        self.function = ""  # which of the two is running
        self.steps, self.most_steps = [program.VERSION], 0
        self.captured: list[Tensor] = []
        # A stand-in is a value or a vector, by its word, or a captured tensor with some indices, as in `table[h]`.
        self.values: dict[Any, str] = {}
        self.rows: dict[Any, tuple[Tensor, list[str]]] = {}
        self.families: dict[Any, list[Any]] = {}  # the keys of all that a write to one would change
        self.stand_ins: list[Tensor] = []  # so that no other object takes one's key
        self.first_words: dict[int, str] = {}  # by place in `stand_ins`, whatever was done in place since

    def key(self, x: Tensor) -> Any:
        """What `values` and `rows` know a tensor by."""
        return x

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        # A tensor made from a number would be a copy to the GPU at every call.
        is_literal = name in ("tensor", "as_tensor") and len(args) > 0 and isinstance(args[0], (int, float))
        if not (is_literal or self.is_traced(args) or (kwargs and self.is_traced(list(kwargs.values())))):
            # `device=score.device` means the inputs' device.
            args = [self.device if _is_meta(x) else x for x in args]
            return func(*args, **{keyword: self.device if _is_meta(x) else x for keyword, x in kwargs.items()})
        if name == "iter":  # only some versions' torch.compile asks this
            return iter([self.__torch_function__(operator.getitem, types, (args[0], i)) for i in range(len(args[0]))])
        if name == "getitem":
            args = (args[0], *args[1]) if isinstance(args[1], tuple) else args
            if self.key(args[0]) in self.rows or not self.is_traced(args[0]):
                return self.index(args[0], args[1:])
        if name in _QUESTIONS and not isinstance(answer := func(*args, **kwargs), Tensor):
            return answer
        if name in _CONVERSIONS:
            needing = "Python's if, and, or, not, min, max, math and lists need a number now"
            raise self.refusal(name, f"{needing}; use torch.where, &, |, ~, torch's functions and tensors")

        word = self.shape_word if name in vectors.OF_SHAPES else self.word
        words = [word(name, x) for x in args if not isinstance(x, torch.device)]
        if kwargs:
            words += [f"{keyword}={word(name, x)}" for keyword, x in kwargs.items() if keyword != "device"]
        if name in IN_PLACE:
            return self.in_place(name, args[0], words)
        result = self.step(name, words)
        if name in vectors.VIEWS:
            return self.views_of(args[0], result)
        return Extreme(*map(self.stand_in, result.split())) if result[-1] == " " else self.stand_in(result)

    def views_of(self, base: Tensor, result: str) -> Any:
        views = [self.stand_in(word) for word in result.split()]
        family = self.families.get(self.key(base), [self.key(base)])
        family.extend([self.key(x) for x in views])
        for x in (base, *views):
            self.families[self.key(x)] = family
        return tuple(views) if result[-1] == " " else views[0]

    def in_place(self, name: str, changed: Tensor, words: list[str]) -> Tensor:
        """`x += y` rebinds x; any other name for the old value, or for a part of it, is refused from now on."""
        if self.key(changed) not in self.values:
            raise self.refusal(name, "it would change a captured tensor")
        for key in self.families.get(self.key(changed), [self.key(changed)]):
            if key in self.values:
                del self.values[key]
        result = self.step(IN_PLACE[name], words)
        old, new = elements_of(words[0]), elements_of(result)
        if new.count(",") != old.count(","):
            raise self.refusal(name, f"its result has shape {tuple(shape_of(result))}, which cannot be stored")
        if new[0] != old[0] and (old[0] == "b" or new[0] == "f"):
            raise self.refusal(name, f"its result is {DTYPES[new[0]]}, which cannot be stored in {DTYPES[old[0]]}")
        return self.stand_in(result if new[0] == old[0] else self.step("type_as", [result, words[0]]))

    def is_traced(self, x: Any) -> bool:
        if isinstance(x, Tensor):
            return self.key(x) in self.values or self.key(x) in self.rows or (self.has_data and x.is_meta)
        if isinstance(x, slice):
            x = (x.start, x.stop, x.step)
        if isinstance(x, (tuple, list)):
            for item in x:
                if self.is_traced(item):
                    return True
        return False

    def stand_in(self, word: str) -> Tensor:
        """Never one that was used before: a function that kept that one would pass it off as a value of this trace."""
        self.first_words[len(self.stand_ins)] = word
        tensor = self.blank(shape_of(word), DTYPES[elements_of(word)[0]])
        self.values[self.key(tensor)] = word
        return tensor

    def blank(self, shape: Any, dtype: torch.dtype) -> Tensor:
        """It is filled with its place, by which `dynamo.missed_step` knows it."""
        self.stand_ins.append(torch.full(shape, len(self.stand_ins), dtype=dtype, device="meta"))
        return self.stand_ins[-1]

    def refusal(self, name: str, reason: str) -> ValueError:
        return ValueError(f"{self.function} cannot use {_IN_ERRORS.get(name, name)}: {reason}")

    def step(self, name: str, words: list[str]) -> str:
        """The word of its result. Several results are each followed by a space."""
        step = " ".join([name, *words])
        outcome = outcome_of(step)
        if outcome in DTYPES:
            result = program.word_of_step(outcome, len(self.steps))
            self.steps.append(step)
        elif outcome != _UNROLLED:
            raise self.refusal(name, outcome)
        elif (result := _unrolled(len(self.steps), step))[0] != "!":
            result, *steps = result.split(";")
            self.steps.extend(steps)
        elif result != f"!{TOO_LONG}":
            raise self.refusal(name, result[1:])
        if len(self.steps) > self.most_steps or result[0] == "!":
            raise too_long(self.function, f"has more than {program.MAX_STEPS} operations")
        return result

    def word(self, name: str, x: Any) -> str:
        """How an argument of the operation `name` is written."""
        if isinstance(x, Tensor):
            return self.values.get(self.key(x)) or self.word_of_tensor(name, x)
        if x is None or isinstance(x, (bool, torch.dtype)):
            return str(x)
        if isinstance(x, (int, torch.SymInt)):
            if has_static_value(x):
                return str(int(guard_scalar(x)))
            # A length that varies under torch.compile must not bring a new kernel each time.
            length = torch.full((), x, dtype=torch.int64, device=self.device)  # type: ignore[arg-type]
            loaded = self.load(length, [])
            return self.step("int", [loaded]) if dynamo.fits_int32(x) else loaded
        if isinstance(x, (float, torch.SymFloat)):
            return str(float(guard_scalar(x)))
        if isinstance(x, str) and x.isalnum():
            return f"'{x}'"
        if isinstance(x, (tuple, list)) and (len(x) == 0 or not any(isinstance(item, (tuple, list)) for item in x)):
            return "(" + "/".join([self.shape_word(name, item) for item in x]) + ")"
        if isinstance(x, slice):
            return ":".join([self.shape_word(name, bound) for bound in (x.start, x.stop, x.step)])
        if x is Ellipsis:
            return "..."
        if isinstance(x, numbers.Real):
            return str(int(x) if isinstance(x, numbers.Integral) else float(x))
        raise self.refusal(name, f"it is not supported with a {type(x).__name__}")

    def shape_word(self, name: str, x: Any) -> str:
        """The same where shapes count: a size is fixed, and a captured tensor of one element keeps its axes."""
        if isinstance(x, Tensor):
            return self.values.get(self.key(x)) or self.word_of_tensor(name, x, keeps_axes=True)
        return self.word(name, guard_scalar(x) if isinstance(x, (int, torch.SymInt)) else x)

    def word_of_tensor(self, name: str, x: Tensor, keeps_axes: bool = False) -> str:
        if self.key(x) in self.rows:
            return self.load(*self.rows[self.key(x)])
        if torch.compiler.is_dynamo_compiling() and (missed := dynamo.missed_step(x)):
            return self.caught_up(name, *missed.split(";"))
        if self.is_traced(x):
            raise self.refusal(name, "it is given a value from another trace, one changed in place, or one not traced")
        return self.load(x, ["0"] * x.dim() if x.numel() == 1 and not keeps_axes else [])

    def caught_up(self, name: str, origin: str, *steps: str) -> str:
        if not steps:
            return self.step(origin, [])
        x = self.stand_ins[int(origin)]
        while steps and steps[0] != "abs" and self.key(x) in self.rows:
            x, steps = self.index(x, [int(steps[0].split()[1])]), steps[1:]
        word = self.first_words.get(int(origin)) or self.word(name, x)
        for step in steps:
            operation, *arguments = step.split()
            word = self.step(operation, [word, *arguments])
        return word

    def index(self, indexed: Tensor, indices: Any) -> Tensor:
        """Of a captured tensor. Nothing is loaded for `table[h]`, since more indices may follow."""
        tensor, words = self.rows.get(self.key(indexed), (indexed, []))
        words = words + [self.word("load", index) for index in indices]
        if len(words) >= tensor.dim() or not are_single_positions(" ".join(words)):
            return self.stand_in(self.load(tensor, words))
        row = self.blank(tensor.shape[len(words) :], tensor.dtype)
        self.rows[self.key(row)] = (tensor, words)
        return row

    def load(self, tensor: Tensor, indices: list[str]) -> str:
        words = [str(self.slot(tensor)), str(tensor.dtype)]
        if len(indices) == tensor.dim() and are_single_positions(" ".join(indices)):
            return self.step("load", words + indices)
        spelled_out, axis = for_each_axis(" ".join(indices), tensor.dim()).split(), 0
        for index in spelled_out:
            if index != "None" and axis == tensor.dim():
                axes = len([x for x in spelled_out if x != "None"])
                raise self.refusal("load", f"a tensor of shape {tuple(tensor.shape)} has no {axes} axes to index")
            # The size of an axis that is sliced becomes a part of the program.
            words.append(f"{index}:{int(guard_scalar(tensor.shape[axis]))}" if ":" in index else index)
            axis += 0 if index == "None" else 1
        return self.step("load", words)

    def slot(self, tensor: Tensor) -> int:
        """The tensor's place among the captured ones, where it is put if it is new."""
        for slot, other in enumerate(self.captured):
            if other is tensor:
                return slot
        if tensor.device != self.device:
            problem = f"it is on {tensor.device}, and the other inputs are on {self.device}"
        elif tensor.dim() > program.MAX_AXES or len(self.captured) == program.MAX_TENSORS:
            problem = f"a call may capture {program.MAX_TENSORS} tensors of up to {program.MAX_AXES} axes"
        else:
            # Indices are clamped into a tensor, so it needs an element.
            self.captured.append(tensor if tensor.numel() > 0 else tensor.new_zeros([1] * tensor.dim()))
            return len(self.captured) - 1
        raise ValueError(f"{self.function} cannot capture a tensor of shape {tuple(tensor.shape)}: {problem}")

    def record(self, score_mod: Any, mask_mod: Any) -> tuple[str, list[Tensor]]:
        if score_mod is not None:
            self.run("score_mod", score_mod, ("f0", "i1", "i2", "i3", "i4"))
        if mask_mod is not None:
            self.run("mask_mod", mask_mod, ("i1", "i2", "i3", "i4"))
        return ";".join(self.steps), self.captured

    def run(self, name: str, function: Any, arguments: tuple[str, ...]) -> None:
        if not callable(function):
            raise TypeError(f"{name} must be a function, got {type(function).__name__}")
        self.function, self.values, self.rows, self.families = name, {}, {}, {}
        self.most_steps = len(self.steps) + program.MAX_STEPS + 1  # the last names the result
        result = self.call(function, [self.stand_in(word) for word in arguments])
        word = self.word(name, result)
        if word[0] == "[" and "," in elements_of(word):
            raise self.refusal(name, f"its shape, {tuple(shape_of(word))}, must be indexed or reduced to one element")
        self.step(name, [elements_of(word)])

    def call(self, function: Any, stand_ins: list[Tensor]) -> Any:
        dynamo.start_trace(stand_ins[0])
        with self:
            return function(*stand_ins)
