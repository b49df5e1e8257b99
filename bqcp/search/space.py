"""The knobs of a search, and the map between their values and points of the unit cube."""

import itertools
import math
import numbers
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.stats import qmc

from bqcp.limits import check_limit
from bqcp.storage.fingerprint import fingerprint

# One float a knob: the value of a Real or an Integer, the position of a Choice's option.
Codes = tuple[float, ...]
# The code of a knob that a starting point leaves to `evaluate`'s own default.
OMITTED = math.inf


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


@dataclass(frozen=True)
class _Range:
    low: float
    high: float
    log: bool = False

    def __post_init__(self) -> None:
        name = type(self).__name__
        if not (_is_number(self.low) and _is_number(self.high)):
            raise TypeError(f"the bounds of {name} must be numbers, got {self.low!r} and {self.high!r}")
        if not isinstance(self.log, bool | np.bool_):
            raise TypeError(f"log must be True or False, got {self.log!r}")
        if not math.isfinite(self.high - self.low):
            raise ValueError(f"the bounds of {name} must be finite, got {self.low} and {self.high}")
        if self.low > self.high:
            raise ValueError(f"{name} needs low <= high, got {self.low} and {self.high}")
        if self.log and self.low <= 0:
            raise ValueError(f"{name} with log=True needs low > 0, got {self.low}")

    def _edges(self) -> tuple[float, float]:
        return self.low, self.high

    def _to_unit(self, codes: np.ndarray) -> np.ndarray:
        if self.low == self.high:
            return np.full_like(codes, 0.5)
        scale = np.log if self.log else np.asarray
        low, high = scale(self._edges())
        return (scale(codes) - low) / (high - low)

    def _from_unit(self, unit: np.ndarray) -> np.ndarray:
        low, high = np.log(self._edges()) if self.log else self._edges()
        codes = low + unit * (high - low)
        codes = np.clip(np.exp(codes) if self.log else codes, self.low, self.high)
        return np.where(unit <= 0, self.low, np.where(unit >= 1, self.high, codes))

    def _code(self, value: Any) -> float:
        return float(value)

    def _identity(self) -> str:
        return f"{type(self).__name__}({self.low!r}, {self.high!r}{', log=True' if self.log else ''})"


@dataclass(frozen=True)
class Real(_Range):
    """Any number from `low` to `high`, both included. With `log`, equal ratios are equal steps."""

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "low", float(self.low))
        object.__setattr__(self, "high", float(self.high))

    def contains(self, value: Any) -> bool:
        return _is_number(value) and bool(self.low <= value <= self.high)

    def _levels(self) -> float:
        return 1 if self.low == self.high else math.inf

    def _value(self, code: float) -> float:
        return float(code)


@dataclass(frozen=True)
class Integer(_Range):
    """A whole number from `low` to `high`, both included. With `log`, equal ratios are equal steps."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.low % 1 or self.high % 1 or max(-self.low, self.high) > 2**52:
            raise ValueError(
                f"the bounds of Integer must be whole numbers within ±2**52, got {self.low} and {self.high}"
            )
        object.__setattr__(self, "low", int(self.low))
        object.__setattr__(self, "high", int(self.high))

    def contains(self, value: Any) -> bool:
        return _is_number(value) and bool(self.low <= value <= self.high and value % 1 == 0)

    def _edges(self) -> tuple[float, float]:
        return self.low - 0.5, self.high + 0.5

    def _from_unit(self, unit: np.ndarray) -> np.ndarray:
        return np.round(super()._from_unit(unit))

    def _levels(self) -> float:
        return self.high - self.low + 1

    def _value(self, code: float) -> int:
        return int(code)


@dataclass(frozen=True, init=False)
class Choice:
    """One of several options that have no order. An option may be any object, None included."""

    options: tuple[Any, ...]

    def __init__(self, options: Iterable[Any]) -> None:
        # A set's order changes from one process to the next, and stored trials refer to positions.
        if isinstance(options, str | bytes | Set | Mapping) or not isinstance(options, Iterable):
            raise TypeError(f"Choice takes a list of options, got {options!r}")
        if isinstance(options, range):
            check_limit("options", len(options))
        object.__setattr__(self, "options", tuple(options))
        check_limit("options", len(self.options))
        if not self.options:
            raise ValueError("Choice needs at least one option")
        names = [_describe(option) for option in self.options]
        for position, name in enumerate(names):
            if names.index(name) != position:
                raise ValueError(f"Choice lists the option {self.options[position]!r} twice")

    def contains(self, value: Any) -> bool:
        return self._code(value) >= 0

    def _code(self, value: Any) -> float:
        """The option's position, or -1. An exact match comes first: 1 and 1.0 can mean different things."""
        for position, option in enumerate(self.options):
            if option is value:
                return float(position)
        name = _describe(value)
        for position, option in enumerate(self.options):
            if _describe(option) == name:
                return float(position)
        for position, option in enumerate(self.options):
            if _is_number(value) and _is_number(option) and option == value:
                return float(position)
        return -1.0

    def _to_unit(self, codes: np.ndarray) -> np.ndarray:
        return (codes + 0.5) / len(self.options)

    def _from_unit(self, unit: np.ndarray) -> np.ndarray:
        return np.clip(np.floor(unit * len(self.options)), 0, len(self.options) - 1)

    def _levels(self) -> float:
        return len(self.options)

    def _value(self, code: float) -> Any:
        return self.options[int(code)]

    def _identity(self) -> str:
        return f"Choice([{', '.join(map(_describe, self.options))}])"


def _describe(option: Any) -> str:
    """Text that tells options apart and is the same in every process."""
    if isinstance(option, np.generic):
        option = option.item()
    if option is None or type(option) in (bool, int, float, str):
        return repr(option)
    if type(option) in (tuple, list):
        return f"{type(option).__name__}({', '.join(map(_describe, option))})"
    return f"<{type(option).__name__} {fingerprint(option)[:16]}>"


Dimension = Real | Integer | Choice


class Space:
    """Named knobs, in order of name so that the order of a user's dict changes nothing."""

    def __init__(self, knobs: Mapping[str, Dimension]) -> None:
        if not isinstance(knobs, Mapping):
            raise TypeError(f"space must be a dict from names to Real, Integer or Choice, got {knobs!r}")
        check_limit("knobs", len(knobs))
        for name, knob in knobs.items():
            if not isinstance(name, str):
                raise TypeError(f"the names in space must be text, got {name!r}")
            if not isinstance(knob, Dimension):
                raise TypeError(f"space[{name!r}] must be a Real, an Integer or a Choice, got {knob!r}")
        self._given_order = list(knobs)
        self.knobs = {name: knobs[name] for name in sorted(knobs)}
        self.unordered = np.array([isinstance(knob, Choice) for knob in self.knobs.values()], dtype=bool)
        self.count = math.prod(float(knob._levels()) for knob in self.knobs.values())

    def __len__(self) -> int:
        return len(self.knobs)

    def identity(self) -> dict[str, str]:
        return {name: knob._identity() for name, knob in self.knobs.items()}

    def encode(self, params: Mapping[str, Any], what: str = "params") -> Codes:
        if not isinstance(params, Mapping):
            raise TypeError(f"{what} must be a dict from knobs to their values, got {params!r}")
        for name in params:
            if name not in self.knobs:
                raise ValueError(f"{what} has {name!r}, which is not in the space: {self._given_order}")
        for name, knob in self.knobs.items():
            if name in params and not knob.contains(params[name]):
                raise ValueError(f"{what} has {name}={params[name]!r}, which is outside {knob}")
        return tuple(
            knob._code(params[name]) if name in params else OMITTED for name, knob in self.knobs.items()
        )

    def decode(self, codes: Codes) -> dict[str, Any]:
        named = dict(zip(self.knobs, codes, strict=True))
        return {
            name: self.knobs[name]._value(named[name]) for name in self._given_order if named[name] != OMITTED
        }

    def to_unit(self, codes: Any) -> np.ndarray:
        """Codes (m, knobs) to points of the unit cube (m, knobs), with NaN for an omitted knob."""
        unit = np.array(codes, dtype=float).reshape(len(codes), len(self))
        omitted = unit == OMITTED
        for column, knob in enumerate(self.knobs.values()):
            unit[:, column] = knob._to_unit(unit[:, column])
        return np.where(omitted, np.nan, unit)

    def from_unit(self, unit: np.ndarray) -> np.ndarray:
        """Points (m, knobs) to the nearest codes (m, knobs)."""
        codes = np.empty_like(unit)
        for column, knob in enumerate(self.knobs.values()):
            codes[:, column] = knob._from_unit(unit[:, column])
        return codes

    def sobol(self, count: int, seed: int) -> np.ndarray:
        """The codes (count, knobs) of the first points of a scrambled Sobol sequence."""
        unit = qmc.Sobol(len(self), rng=seed).random_base2(max(count - 1, 0).bit_length())
        return self.from_unit(unit[:count])

    def grid(self, limit: int) -> np.ndarray:
        """The codes of the first `limit` points of a finite space, (m, knobs)."""
        axes = [
            (0 if isinstance(knob, Choice) else knob.low) + np.arange(min(limit, knob._levels()))
            for knob in self.knobs.values()
        ]
        return np.array(list(itertools.islice(itertools.product(*axes), limit)), dtype=float)


def sobol_params(knobs: Mapping[str, Dimension], count: int, seed: int) -> list[dict[str, Any]]:
    """Params spread evenly over a space. A small finite space repeats some."""
    space = Space(knobs)
    return [space.decode(tuple(codes)) for codes in space.sobol(count, seed)]
