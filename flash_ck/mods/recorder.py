"""Writes down what PyTorch is asked to do with stand-in tensors, in code that torch.compile can inline."""

import functools
import numbers
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value
from torch.overrides import TorchFunctionMode

from flash_ck.mods import dynamo, program
from flash_ck.mods.expression import Kind, Node
from flash_ck.mods.operations import IN_PLACE
from flash_ck.mods.program import DTYPES

_QUESTIONS = ("get", "len", "hash", "dim", "size", "numel", "is_floating_point")
_CONVERSIONS = ("__bool__", "__int__", "__index__", "__float__", "item", "tolist")
_IN_ERRORS = {"load": "indexing", "score_mod": "its result", "mask_mod": "its result"}
_META = torch.device("meta")


class ModTooLong(ValueError):
    """A function that would take minutes to compile."""


def too_long(function: str, problem: str) -> ValueError:
    return ModTooLong(f"{function} {problem}; work out its values ahead, and look them up in a tensor")


@functools.lru_cache(maxsize=4096)
def _cached_outcome(step: str) -> str:
    try:
        result = program.evaluate(step, lambda word: Node("argument", Kind(program.LETTERS.index(word[0]))))
    except ValueError as error:
        return str(error)
    return program.LETTERS[result.kind]


@torch.compiler.assume_constant_result
def outcome_of(step: str) -> str:
    """The letter of the kind that a step gives, or why it is refused."""
    return _cached_outcome(step)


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
        # A stand-in is a value, by its word, or a captured tensor with some of its indices, as in `table[h]`.
        self.values: dict[Any, str] = {}
        self.rows: dict[Any, tuple[Tensor, list[str]]] = {}
        self.stand_ins: list[Tensor] = []  # so that no other object takes one's key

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
        if name == "getitem":
            return self.index(args[0], args[1] if isinstance(args[1], tuple) else (args[1],))
        if name in _QUESTIONS and not isinstance(answer := func(*args, **kwargs), Tensor):
            return answer
        if name in _CONVERSIONS:
            needing = "Python's if, and, or, not, min, max, math and lists need a number now"
            raise self.refusal(name, f"{needing}; use torch.where, &, |, ~, torch's functions and tensors")

        words = [self.word(name, x) for x in args if not isinstance(x, torch.device)]
        if kwargs:
            words += [f"{keyword}={self.word(name, x)}" for keyword, x in kwargs.items() if keyword != "device"]
        if name not in IN_PLACE:
            return self.stand_in(self.step(name, words))
        if self.key(args[0]) not in self.values:
            raise self.refusal(name, "it would change a captured tensor")
        del self.values[self.key(args[0])]  # `x += y` rebinds x; any other name for the old value is refused now
        old, new = words[0], self.step(IN_PLACE[name], words)
        if new[0] != old[0] and (old[0] == "b" or new[0] == "f"):
            raise self.refusal(name, f"its result is {DTYPES[new[0]]}, which cannot be stored in {DTYPES[old[0]]}")
        return self.stand_in(new if new[0] == old[0] else self.step("type_as", [new, old]))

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
        tensor = torch.full((), int(word[1:]), dtype=DTYPES[word[0]], device="meta")
        self.values[self.key(tensor)] = word
        self.stand_ins.append(tensor)
        return tensor

    def refusal(self, name: str, reason: str) -> ValueError:
        return ValueError(f"{self.function} cannot use {_IN_ERRORS.get(name, name)}: {reason}")

    def step(self, name: str, words: list[str]) -> str:
        step = " ".join([name, *words])
        outcome = outcome_of(step)
        if outcome not in DTYPES:
            raise self.refusal(name, outcome)
        self.steps.append(step)
        if len(self.steps) > self.most_steps:
            raise too_long(self.function, f"has more than {program.MAX_STEPS} operations")
        return program.word_of_step(outcome, len(self.steps) - 1)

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
        if isinstance(x, (tuple, list)) and len(x) == 0:
            return "()"
        if isinstance(x, numbers.Real):
            return str(int(x) if isinstance(x, numbers.Integral) else float(x))
        raise self.refusal(name, f"it is not supported with a {type(x).__name__}")

    def word_of_tensor(self, name: str, x: Tensor) -> str:
        if x.numel() != 1:
            raise self.refusal(name, f"a tensor of shape {tuple(x.shape)} must be indexed down to one element")
        if torch.compiler.is_dynamo_compiling() and (step := dynamo.missed_step(x)):
            return self.step(step, [])
        if self.key(x) not in self.rows and self.is_traced(x):
            raise self.refusal(name, "it is given a value from another trace, one changed in place, or one not traced")
        tensor, indices = self.rows.get(self.key(x), (x, []))
        return self.load(tensor, indices + ["0"] * x.dim())

    def index(self, indexed: Tensor, indices: tuple[Any, ...]) -> Tensor:
        tensor, words = self.rows.get(self.key(indexed), (indexed, []))
        words = words + [self.word("load", index) for index in indices]
        if self.is_traced(tensor):
            raise self.refusal("load", "the tensor must be made outside the function, and not come from another trace")
        if len(words) > tensor.dim():
            raise self.refusal("load", f"a tensor of shape {tuple(tensor.shape)} has no {len(words)} axes to index")
        if len(words) == tensor.dim():
            return self.stand_in(self.load(tensor, words))
        row = torch.empty(tensor.shape[len(words) :], dtype=tensor.dtype, device="meta")
        self.rows[self.key(row)] = (tensor, words)
        self.stand_ins.append(row)
        return row

    def load(self, tensor: Tensor, indices: list[str]) -> str:
        return self.step("load", [str(self.slot(tensor)), str(tensor.dtype), *indices])

    def slot(self, tensor: Tensor) -> int:
        """The tensor's place among the captured ones, where it is put if it is new."""
        for slot, other in enumerate(self.captured):
            if other is tensor:
                return slot
        if tensor.requires_grad and torch.is_grad_enabled():
            problem = "it needs a gradient, which only `bias` gets; detach it, or pass it as `bias`"
        elif tensor.device != self.device:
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
        self.function, self.values, self.rows = name, {}, {}
        self.most_steps = len(self.steps) + program.MAX_STEPS + 1  # the last names the result
        result = self.call(function, [self.stand_in(word) for word in arguments])
        self.step(name, [self.word(name, result)])

    def call(self, function: Any, stand_ins: list[Tensor]) -> Any:
        dynamo.start_trace(stand_ins[0])
        with self:
            return function(*stand_ins)
