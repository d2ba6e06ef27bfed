"""Vectors within a mod: tensors of a small, fixed shape, whose every element is a value of the program.

A step on vectors has the words of a program's steps, and three more: a vector `[2,1|f5,f8]`, a sequence `(a/b)`, and a
slice `start:stop:step`. A slice of a captured tensor ends in `:size`. No program holds these: they are unrolled first.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from flash_ck.mods import program

TOO_LONG = "it has too many elements"


def shape_of(word: str) -> list[int]:
    return [int(size) for size in word[1:].split("|")[0].split(",")] if word[0] == "[" else []


def elements_of(word: str) -> str:
    """Their words, with commas between."""
    return word[:-1].split("|")[1] if word[0] == "[" else word


def are_single_positions(indices: str) -> bool:
    return not ("[" in indices or "(" in indices or "None" in indices or ":" in indices or "..." in indices)


def for_each_axis(indices: str, axes: int) -> str:
    """The indices, with a whole slice for each axis that they leave out."""
    given = len([index for index in indices.split() if index not in ("None", "...")])
    return (indices if "..." in indices else f"{indices} ...").replace("...", "None:None:None " * (axes - given), 1)


def check_count(count: int) -> None:
    if count > program.MAX_STEPS:
        raise ValueError(TOO_LONG)
    if count == 0:
        raise ValueError("a vector must not be empty")


class Unroller:
    """Writes steps from `place` on. Its vectors are tensors of places in `words`, for PyTorch to rearrange."""

    def __init__(self, place: int) -> None:
        self.place = place
        self.steps: list[str] = []
        self.words: list[str] = []

    def vector(self, words: Iterable[str], shape: Sequence[int] = (-1,)) -> Tensor:
        first = len(self.words)
        self.words += words
        return torch.arange(first, len(self.words), device="cpu").view(tuple(shape))

    def elements(self, x: Tensor) -> list[str]:
        check_count(x.numel())
        return [self.words[place] for place in x.flatten().tolist()]

    def letter(self, x: Tensor) -> str:
        """That of the kind which all of the elements are promoted to."""
        return max((word[0] for word in self.elements(x)), key=program.LETTERS.index)

    def read(self, word: str) -> Any:
        if word[0] == "[":
            return self.vector(elements_of(word).split(","), shape_of(word))
        if word[0] == "(" and word != "()":
            return tuple(map(self.read, word[1:-1].split("/")))
        if ":" in word:
            start, stop, step, *size = map(self.read, word.split(":"))
            if any(isinstance(bound, Tensor) for bound in (start, stop, step)):
                raise ValueError("a slice's bounds must be Python integers")
            return range(*size)[start:stop:step] if size else slice(start, stop, step)
        return ... if word == "..." else program.argument(word, lambda value: self.vector([value], ()))

    def written(self, x: Tensor) -> str:
        words = self.elements(x)
        return f"[{','.join(map(str, x.shape))}|{','.join(words)}]" if x.dim() else words[0]

    def step(self, *words: str) -> str:
        self.steps.append(" ".join(words))
        check_count(len(self.steps))
        return program.word_of_step(program.letter_of(self.steps[-1]), self.place + len(self.steps) - 1)

    def each(self, name: str, /, *arguments: Any, **keywords: Any) -> Tensor:
        """A program's operation, on each element of its broadcast operands."""
        operands = [*(("", x) for x in arguments), *((f"{keyword}=", x) for keyword, x in keywords.items())]
        if any(x is ... or (isinstance(x, tuple | slice) and x) for _, x in operands):
            raise ValueError("it is not supported with a sequence or a slice")
        like = torch.broadcast_tensors(*(x for _, x in operands if isinstance(x, Tensor)))[0]
        check_count(like.numel())

        def words(x: Any) -> list[str]:
            return self.elements(x.expand_as(like)) if isinstance(x, Tensor) else [repr(x)] * like.numel()

        columns = [[prefix + word for word in words(x)] for prefix, x in operands]
        return self.vector([self.step(name, *row) for row in zip(*columns, strict=True)], like.shape)

    def cast(self, x: Tensor, letter: str) -> Tensor:
        is_done = all(word[0] == letter for word in self.elements(x))
        return x if is_done else self.each("to", x, program.DTYPES[letter])
