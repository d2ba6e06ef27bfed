"""The recorder of an eager call, where microseconds count. It looks the usual steps up, and leaves the rest, and every
refusal, to the general recorder. A program of usual steps alone is remembered, where its functions have a key."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from flash_ck.mods import dynamo, program, seen
from flash_ck.mods.program import DTYPES
from flash_ck.mods.recorder import Recorder, name_of, outcome_of, too_long

_CONSTANTS = (bool, int, float, torch.dtype)
_GETITEM = Tensor.__getitem__
_MAX_PROGRAMS = 1024  # numbers are in the keys, and may change at every call
_PROGRAMS: dict[Any, tuple[str, list[int]]] = {}  # each text, and the places of its captured tensors in its key
with _disable_current_modes():  # a tracer may be at work when this module is first needed
    _BLANKS = {letter: torch.empty((), dtype=dtype, device="meta") for letter, dtype in DTYPES.items()}


@functools.lru_cache(maxsize=4096)
def _usual_step(place: int, function: Any, *arguments: Any) -> tuple[str, str] | None:
    """The text and the value's word of the step at this place in a program, unless it is special or refused."""
    step = " ".join(["load" if function is _GETITEM else name_of(function), *map(str, arguments)])
    outcome = outcome_of(step)
    return (step, program.word_of_step(outcome, place)) if outcome in DTYPES else None


class EagerRecorder(Recorder):
    key = id  # type: ignore[assignment]  # a tensor's hash is Python code

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.is_only_mode = not (torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack())
        self.is_usual = True  # whether nothing has depended on a tensor's sizes or values

    @dynamo.never_compiled  # a user's function may call a compiled one
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        place, usual = len(self.steps), None
        if place < self.most_steps:
            if func is _GETITEM:
                table, indices = args
                words = self.plain_words(indices if type(indices) is tuple else (indices,))
                if words and id(table) in self.rows:
                    table, earlier = self.rows[id(table)]
                    words = earlier + words
                if words and not table.is_meta and table.dim() == len(words):
                    usual = _usual_step(place, func, self.slot(table), table.dtype, *words)
            elif not kwargs:
                if words := self.plain_words(args):
                    usual = _usual_step(place, func, *words)
            elif words := self.plain_words((*args, *kwargs.values())):
                named = (f"{keyword}={word}" for keyword, word in zip(kwargs, words[len(args) :], strict=True))
                usual = _usual_step(place, func, *words[: len(args)], *named)
        if usual is None:
            self.is_usual = False
            return super().__torch_function__(func, types, args, kwargs)
        step, word = usual
        self.steps.append(step)
        return self.stand_in(word)

    def plain_words(self, operands: tuple[Any, ...]) -> list[str] | None:
        """Their words, if one is a value of this trace, and the others are too or are plain constants."""
        words, is_traced = [], False
        for x in operands:
            if word := self.values.get(id(x)):
                is_traced = True
            elif type(x) in _CONSTANTS or (type(x) is tuple and not x):
                word = str(x)
            else:
                return None
            words.append(word)
        return words if is_traced else None

    def word_of_tensor(self, name: str, x: Tensor, keeps_axes: bool = False) -> str:
        self.is_usual = False
        return super().word_of_tensor(name, x, keeps_axes)

    def stand_in(self, word: str) -> Tensor:
        if (blank := _BLANKS.get(word[0])) is None:
            return super().stand_in(word)
        # The quickest ways to a new tensor. Another mode would see the first.
        tensor = blank.data if self.is_only_mode else Tensor._make_subclass(Tensor, blank)
        self.values[id(tensor)] = word
        self.stand_ins.append(tensor)
        return tensor

    def blank(self, shape: Any, dtype: torch.dtype) -> Tensor:
        self.stand_ins.append(torch.empty(shape, dtype=dtype, device="meta"))
        return self.stand_ins[-1]

    def call(self, function: Any, stand_ins: list[Tensor]) -> Any:
        try:
            with self:
                return function(*stand_ins)
        except RecursionError:
            raise too_long(self.function, "nests more calls than Python allows") from None


@dynamo.never_compiled
def record(score_mod: Any, mask_mod: Any, device: torch.device) -> tuple[str, list[Tensor]]:
    key, tensors = seen.key_of(score_mod, mask_mod)
    if (known := _PROGRAMS.get((key, device))) is not None:
        return known[0], [tensors[place] for place in known[1]]
    recorder = EagerRecorder(device)
    text, captured = recorder.record(score_mod, mask_mod)
    if key is not None and recorder.is_usual:
        places = [place for x in captured for place in tensors if tensors[place] is x]
        if len(_PROGRAMS) >= _MAX_PROGRAMS:
            _PROGRAMS.clear()
        if len(places) == len(captured) and key == seen.key_of(score_mod, mask_mod)[0]:  # no thread rebound a name
            _PROGRAMS[key, device] = text, places
    return text, captured
