"""The text that stands for a call's mods, in `Attention.mods` and so in exported graphs, and what it means.

ALiBi reads `v1;load 0 torch.float32 i2;sub i4 i3;mul f5 i6;add f0 f7;score_mod f8`. After the version, each step is an
operation and its arguments, and defines the next value. A value is written as its kind's letter and its number; the
first five are the score, batch, head, query and key. A load names a tensor by its place in `Attention.captured`.
For a backward pass, a last step such as `gradients 0 2` names the tensors that are to get one.
"""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flash_ck.mods.derivative import slope_of, slopes_by_loads
from flash_ck.mods.expression import Kind, Node, cast, node
from flash_ck.mods.operations import OPERATIONS

VERSION = "v1"
MAX_TENSORS, MAX_AXES = 8, 4  # as in `Captured`, in params.h
MAX_STEPS = 4096  # of each function, when it is traced
LETTERS = "bilf"  # by Kind
DTYPES = {"b": torch.bool, "i": torch.int32, "l": torch.int64, "f": torch.float32}
ARGUMENTS = (
    Node("argument", Kind.FLOAT, detail="score"),
    *(Node("argument", Kind.INT32, detail=name) for name in ("batch", "head", "query", "key")),
)

_NUMBERS = {x.detail: number for number, x in enumerate(ARGUMENTS)}
_WORDS = {"True": True, "False": False, "None": None, "()": ()}


class Program(NamedTuple):
    score: Node | None
    slope: Node | None
    visible: Node | None
    loads: tuple[tuple[int, torch.dtype, int], ...]  # the place, dtype and number of axes of what is read
    trained: tuple[int, ...]  # the places of the tensors that get a gradient
    reads: dict[Node, Node]  # the score's loads from those, and its derivative by each


def word_of_step(letter: str, place: int) -> str:
    """How a step's value is written. The version has place 0."""
    return f"{letter}{len(ARGUMENTS) + place - 1}"


def argument(word: str, value_of: Callable[[str], Any]) -> Any:
    if re.fullmatch(rf"[{LETTERS}]\d+", word):
        return value_of(word)
    if word in _WORDS:
        return _WORDS[word]
    if word.startswith("torch."):
        return getattr(torch, word.removeprefix("torch."))
    if word.startswith("'"):
        return word.strip("'")
    return int(word) if word.lstrip("-").isdigit() else float(word)


def _score_result(x: Any) -> Node:
    return cast(x, Kind.FLOAT)


def _mask_result(x: Any) -> Node:
    if node(x).kind == Kind.FLOAT:
        raise ValueError("it must be bool or integer")
    return cast(x, Kind.BOOL)


_STEPS: dict[str, Callable[..., Node]] = {**OPERATIONS, "score_mod": _score_result, "mask_mod": _mask_result}


def parts_of(step: str, read: Callable[[str], Any]) -> tuple[str, list[Any], dict[str, Any]]:
    """Its operation's name, its positional arguments and its keywords."""
    name, *words = step.split()
    pairs = [word.rpartition("=")[::2] for word in words]
    return name, [read(word) for key, word in pairs if not key], {key: read(word) for key, word in pairs if key}


def evaluate(step: str, value_of: Callable[[str], Node]) -> Node:
    if step.split()[0] not in _STEPS:
        raise ValueError("it is not supported")
    name, positional, keywords = parts_of(step, lambda word: argument(word, value_of))
    try:
        return _STEPS[name](*positional, **keywords)
    except (TypeError, KeyError, AttributeError) as error:
        raise ValueError("it is not supported with these arguments") from error


def letter_of(step: str) -> str:
    """That of the kind which a step gives."""
    return LETTERS[evaluate(step, lambda word: Node("argument", Kind(LETTERS.index(word[0])))).kind]


@functools.lru_cache(maxsize=1024)
def parse(mods: str) -> Program:
    version, *steps = mods.split(";")
    if version != VERSION:
        raise ValueError(f"mods must be of version {VERSION}, got {version!r}; trace or export the model again")
    trained = tuple(map(int, steps.pop().split()[1:])) if steps[-1].startswith("gradients") else ()
    values = list(ARGUMENTS)
    for step in steps:
        values.append(evaluate(step, lambda word: values[int(word[1:])]))
    results = {step.split()[0]: value for step, value in zip(steps, values[len(ARGUMENTS) :], strict=True)}
    score = results.get("score_mod")
    loads = {(x.detail[0], x.detail[1], len(x.operands)): None for x in values if x.primitive == "load"}
    slopes = slopes_by_loads(score) if score and trained else {}
    reads = {load: slope for load, slope in slopes.items() if load.detail[0] in trained}
    return Program(
        score, score and slope_of(score, ARGUMENTS[0]), results.get("mask_mod"), tuple(loads), trained, reads
    )


def with_gradients(mods: str, needed: Sequence[bool]) -> str:
    """The program of a backward pass that gives these captured tensors their gradients."""
    return f"{mods};gradients {' '.join(str(slot) for slot, is_needed in enumerate(needed) if is_needed)}"


@functools.lru_cache(maxsize=1024)
def within_chunks(mods: str, chunk: int, slot: int | None = None, by_batch: bool = False) -> str:
    """The program that also hides each key outside its query's chunk.

    The tensor at `slot` holds what is added to a query's index: one int32, or one for each batch entry.
    """
    steps = (mods or VERSION).split(";")
    last = [steps.pop()] if steps[-1].startswith("gradients") else []
    shown = [word_of_step("b", place) for place, step in enumerate(steps) if step.startswith("mask_mod")]

    def value(letter: str, step: str) -> str:
        steps.append(step)
        return word_of_step(letter, len(steps) - 1)

    batch, query, key = (f"i{_NUMBERS[name]}" for name in ("batch", "query", "key"))
    if slot is not None:
        offset = value("i", f"load {slot} torch.int32 {batch if by_batch else 0}")
        query = value("i", f"add {query} {offset}")
    visible = value("b", " ".join(["eq", *(value("i", f"floordiv {index} {chunk}") for index in (query, key))]))
    if shown:
        visible = value("b", f"logical_and {shown[-1]} {visible}")
    return ";".join([*steps, f"mask_mod {visible}", *last])


def _after_two_steps(mods: str, first: str, second: str, replaced: dict[int, int]) -> list[str]:
    """The version, these two steps, and then the program's own, which read them in place of some arguments."""

    def renumbered(word: re.Match[str]) -> str:
        number = int(word[2])
        return f"{word[1]}{number + 2 if number >= len(ARGUMENTS) else replaced.get(number, number)}"

    version, steps = mods.split(";", 1)
    return [version, first, second, *re.sub(rf"\b([{LETTERS}])(\d+)\b", renumbered, steps).split(";")]


def with_first_indices(mods: str, batch: int, head: int) -> str:
    """The program for a shard of a call, whose batch entries and heads are numbered from these."""
    return ";".join(_after_two_steps(mods, f"add i1 {batch}", f"add i2 {head}", {1: 5, 2: 6}))


def reads(mods: str, index: str) -> bool:
    return re.search(rf"\bi{_NUMBERS[index]}\b", mods) is not None


def for_samples(mods: str, index: str, places: int, mapped: Sequence[int]) -> str:
    """The program for a call whose `index`, the batch or the head, runs through several samples.

    The tensor at slot `places` has two rows: each one's sample, and its index within that. Those at the slots `mapped`
    have gained a first axis, of samples.
    """
    sample, within = (f"load {places} torch.int32 {row} i{_NUMBERS[index]}" for row in (0, 1))
    steps = [step.split() for step in _after_two_steps(mods, sample, within, {_NUMBERS[index]: 6})]
    return ";".join(" ".join([*x[:3], "i5", *x[3:]] if x[0] == "load" and int(x[1]) in mapped else x) for x in steps)


def check_captured(mods: str, captured: Sequence[Tensor], device: torch.device) -> None:
    """The kernels read each tensor as the program declares it, and an exported graph may be handed another."""
    for slot, dtype, axes in parse(mods).loads:
        if not 0 <= slot < len(captured) <= MAX_TENSORS:
            raise ValueError(f"captured must hold {slot + 1} to {MAX_TENSORS} tensors, got {len(captured)}")
        tensor = captured[slot]
        shape = tensor.shape
        if tensor.dtype != dtype or tensor.device != device or not len(shape) == axes <= MAX_AXES:
            found = f"{tensor.dtype} on {tensor.device} with {len(shape)}"
            raise ValueError(f"a captured tensor must be {dtype} on {device} with {axes} axes, got {found}")
        if not all(0 < size < 2**31 for size in shape):
            raise ValueError(f"a captured tensor's sizes must be from 1 to 2**31 - 1, got {tuple(shape)}")
