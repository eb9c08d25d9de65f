"""Running a round again without its Python.

Between stages, the code of a round only passes arrays on and branches on what `flow.read` gives it. So a round that
reads the same values as an earlier one calls the same programs, wired alike. `Replayed` records those calls in a tree
that forks at each read, and follows it. The Python, which takes longer than a small table's tree, then runs only for
a path that is new.
"""

import contextvars
import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from jaxboost.boosting.run.packing import Part, Place, read_place
from jaxboost.kernels.layout import Array

Tree = TypeVar("Tree")
Run = Callable[[list[Array]], Sequence[jax.Array]]


class _Form(NamedTuple):
    """How arrays make up a pytree: each leaf's array, and its place in that if it is a `Part`."""

    structure: PyTreeDef
    leaves: tuple[tuple[int, Place | None], ...]


class Flat(NamedTuple, Generic[Tree]):
    """A pytree as its distinct arrays. It is only put together when someone looks at it."""

    arrays: list[Array]
    form: _Form

    @classmethod
    def of(cls, tree: Tree) -> "Flat[Tree]":
        leaves, structure = jax.tree.flatten(tree)
        sources = [_source(leaf) for leaf in leaves]
        arrays = {id(array): array for array, _ in sources}
        position = {key: index for index, key in enumerate(arrays)}
        return cls(list(arrays.values()), _Form(structure, tuple((position[id(array)], at) for array, at in sources)))

    def tree(self) -> Tree:
        arrays = self.arrays
        return self.form.structure.unflatten(
            [arrays[index] if place is None else Part(arrays[index], place) for index, place in self.form.leaves]
        )


def stacks(flats: list[Flat[Tree]]) -> Iterator[Tree]:
    """For each run of pytrees of one form, one of NumPy arrays with a new first axis."""
    for form, run in itertools.groupby(flats, lambda flat: flat.form):
        by_array = zip(*(flat.arrays for flat in run), strict=True)
        arrays = [np.stack([np.asarray(array) for array in column]) for column in by_array]
        yield form.structure.unflatten(
            [arrays[index] if place is None else read_place(arrays[index], place) for index, place in form.leaves]
        )


@dataclasses.dataclass
class _Stretch:
    """Calls with no read between them. *Slots* number the inputs, and then each call's constants and results.

    Attributes:
        calls: Each with its constants, and the slots of its arguments.
        read: The slot and place of the value that is read next, which picks one of `following`.
        results: At the end of a path instead, the slots and the form of each result.
    """

    calls: list[tuple[Run, list[Array], list[int]]] = dataclasses.field(default_factory=list)
    read: tuple[int, Place | None] | None = None
    following: dict[int, "_Stretch"] = dataclasses.field(default_factory=dict)
    results: list[tuple[list[Array], list[int], _Form]] | None = None


class Recorder:
    """Notes what the Python of a round does. The calls that were already replayed are not made again."""

    def __init__(self, inputs: list[Array], replayed: list[Sequence[jax.Array]]) -> None:
        self.path = [_Stretch()]
        self.values_read: list[int] = []
        self._replayed = iter(replayed)
        self._arrays = list(inputs)  # kept alive, so that no id is used twice
        self._slot_of = {id(array): slot for slot, array in enumerate(inputs)}

    def call(self, run: Run, arguments: list[Array], device: jax.Device) -> Sequence[jax.Array]:
        constants, slots = self.slots(arguments)
        self.path[-1].calls.append((run, [_on(device, constant) for constant in constants], slots))
        results = next(self._replayed, None) or run(arguments)
        self._add(results)
        return results

    def read(self, scalar: Array | Part, value: int) -> None:
        array, place = _source(scalar)
        if id(array) in self._slot_of:  # any other is the same in every round
            self.path[-1].read = self._slot_of[id(array)], place
            self.path.append(_Stretch())
            self.values_read.append(value)

    def slots(self, arrays: list[Array]) -> tuple[list[Array], list[int]]:
        """The arrays that are new, and so come from outside the round; and the slots of all."""
        constants = list({id(array): array for array in arrays if id(array) not in self._slot_of}.values())
        self._add(constants)
        return constants, [self._slot_of[id(array)] for array in arrays]

    def _add(self, arrays: Sequence[Array]) -> None:
        for array in arrays:
            self._slot_of[id(array)] = len(self._arrays)
            self._arrays.append(array)


recorder: contextvars.ContextVar[Recorder | None] = contextvars.ContextVar("recorder", default=None)


class Replayed:
    """`function(tree) -> trees`, on flat pytrees. All that it closes over must stay the same.

    A replayed round keeps all its intermediate arrays until its end, so `records` is for small tables.
    """

    def __init__(self, function: Callable[..., tuple], *, records: bool) -> None:
        self._function = function
        self._records = records
        self._roots: dict[Hashable, _Stretch] = {}
        self._forms: dict[_Form, _Form] = {}  # equal forms are one object, so that its id can stand for it

    def __call__(self, given: Flat) -> list[Flat]:
        if not self._records:
            return [Flat.of(result) for result in self._function(given.tree())]
        slots = list(given.arrays)
        replayed = []
        stretch = self._roots.get(id(given.form))
        while stretch is not None:
            for run, constants, arguments in stretch.calls:
                slots += constants
                replayed.append(run([slots[slot] for slot in arguments]))
                slots += replayed[-1]
            if stretch.results is not None:
                results = []
                for constants, result, form in stretch.results:
                    slots += constants
                    results.append(Flat([slots[slot] for slot in result], form))
                return results
            slot, place = stretch.read  # type: ignore[misc]
            words = np.asarray(slots[slot])
            stretch = stretch.following.get((words if place is None else read_place(words, place)).item())
        return self._record(given, replayed)

    def _record(self, given: Flat, replayed: list[Sequence[jax.Array]]) -> list[Flat]:
        notes = Recorder(given.arrays, replayed)
        token = recorder.set(notes)
        try:
            flats = [Flat.of(result) for result in self._function(given.tree())]
        finally:
            recorder.reset(token)
        flats = [Flat(flat.arrays, self._forms.setdefault(flat.form, flat.form)) for flat in flats]
        notes.path[-1].results = [(*notes.slots(flat.arrays), flat.form) for flat in flats]
        if self._forms.get(given.form) is given.form:  # only a form that rounds hand on will be seen again
            stretch = self._roots.setdefault(id(given.form), notes.path[0])
            for value, following in zip(notes.values_read, notes.path[1:], strict=True):
                stretch = stretch.following.setdefault(value, following)
        return flats


def _on(device: jax.Device, constant: Array) -> jax.Array:
    return constant if isinstance(constant, jax.Array) else jax.device_put(constant, device)


def _source(leaf: Array | Part) -> tuple[Array, Place | None]:
    return (leaf.packed, leaf.place) if isinstance(leaf, Part) else (leaf, None)
