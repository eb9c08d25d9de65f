"""Text that is really numbers, measurements or dates. As categories it would train, and lose its order."""

import collections
import re
from collections.abc import Hashable, Sequence

import numpy as np

_DIGITS = r"(\d+([.,'’\s]\d{2,3})*([.,]\d*)?|[.,]\d+)([eE][-+]?\d{1,3})?"
_SYMBOLS = "$€£¥₹₩₽₺₪฿¢"
_SIGNS = rf"[\s'(<>≤≥~≈+−{_SYMBOLS}-]*"
_CURRENCIES = (
    "EUR|USD|GBP|JPY|CHF|CNY|RMB|CAD|AUD|NZD|SEK|NOK|DKK|PLN|CZK|HUF|INR|BRL|MXN|RUB|KRW|ZAR|HKD|SGD|TRY|AED|"
    r"US\$|R\$|C\$|A\$|Rs\.?|kr\.?|zł"
)
_UNITS = (
    r"[kmµμ]?g|lbs?|oz|[kcmµμn]?m[²³23]?|ft|mi|[mcd]l|km/h|m/s|mph|mpg|°\s?[CF]?|[kM]Wh?|[kMG]?Hz|[kh]Pa|psi|rpm|ms|"
    r"[kKMGT]i?B"
)
_NUMBER = re.compile(rf"{_SIGNS}({_CURRENCIES})?{_SIGNS}{_DIGITS}\s*({_CURRENCIES}|{_UNITS})?[\s)%‰{_SYMBOLS}-]*")
# An amount with cents after any currency's code, and two units in a row, as in 1h 30m or 5'11".
_AMOUNT = re.compile(r"[A-Z]{3} ?-?\d[\d.,]*[.,]\d\d")
_COMPOUND = re.compile(r"""\d+ ?(d|h|hr|m|min|ft|st|lb|'|′) ?\d+ ?(h|m|min|s|in|lb|oz|"|''|″)""")
# Any other unit is up to three words, such as "sq ft" or "l/100km". Labels look the same: "3 Series", "4WD", "12A".
_WORD = r"[^\W\d_][^\s\d]*(?:[23]|(?<=/)\d+[a-z]+)?"
_WITH_UNIT = re.compile(rf"{_SIGNS}(?P<number>{_DIGITS})(?P<unit>\s*{_WORD}( {_WORD}){{0,2}})\s*")
_MOST_LABELS = 12  # whole numbers before one word that still pass for labels, such as terms of "36 months"
_LONGEST = 64  # characters; longer text is no single value, and would make the patterns slow

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAYS = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?",
    r"\d\d?[-/.]\d\d?[-/.](\d\d){1,2}",
    rf"\d\d?[- ]{_MONTH}[- ](\d\d){{1,2}}",
    rf"{_MONTH} \d\d?,? \d{{4}}",
)
_DATE = re.compile(rf"\s*({'|'.join(_DAYS)})([ T]\d.*)?\s*", re.IGNORECASE)
# What any of the patterns may start with. It rules out most real text in a single quick pass.
_START = re.compile(rf"[\W\d]|(?:[A-Z]{{3}}|{_CURRENCIES})[\W\d]*\d|(?i:{_MONTH}) \d")


def find_disguise(values: Sequence[Hashable], counts: np.ndarray) -> tuple[str, np.ndarray] | None:
    """What a text column mostly holds, by distinct values or by rows, if that is "numbers" or "dates".

    Args:
        values: The column's distinct values, without nulls.
        counts: (values,) the rows that have each.

    Returns:
        That word, and (values,) which values kept the column from being read as such.
    """
    texts = [value.strip() if isinstance(value, str) else "" for value in values]
    texts = [text if len(text) <= _LONGEST and _START.match(text) else "" for text in texts]
    is_other_type = np.array([not isinstance(value, str) for value in values], bool)
    if not _is_most(is_other_type | np.array(list(map(bool, texts)), bool), counts):
        return None
    is_number = is_other_type | _are_measurements(texts)
    for pattern in (_NUMBER, _AMOUNT, _COMPOUND):
        is_number |= _matching(pattern, texts)
    if _is_most(is_number, counts):
        return "numbers", _culprits(values, is_number)
    is_date = is_other_type | _matching(_DATE, texts)
    if _is_most(is_date, counts):
        return "dates", _culprits(values, is_date)
    return None


def _is_most(chosen: np.ndarray, counts: np.ndarray) -> bool:
    return bool(2 * chosen.sum() > len(chosen) or 2 * counts[chosen].sum() > counts.sum())


def _matching(pattern: re.Pattern, texts: list[str]) -> np.ndarray:
    return np.array([pattern.fullmatch(text) is not None for text in texts], bool)


def _are_measurements(texts: list[str]) -> np.ndarray:
    """(texts,) whether each is a number before a word that follows many numbers, or several with a fraction."""
    by_unit: dict[str, dict[int, str]] = collections.defaultdict(dict)
    for position, text in enumerate(texts):
        if match := _WITH_UNIT.fullmatch(text):
            by_unit[match["unit"]][position] = match["number"]
    letters = [unit for unit in by_unit if len(unit) == 1]
    is_measurement = np.zeros(len(texts), bool)
    for unit, numbers in by_unit.items():
        has_fraction = len(numbers) > 1 and not all(number.isdigit() for number in numbers.values())
        is_seat = unit in letters and len(letters) > 1  # as in 12A and 12B
        if has_fraction or (len(numbers) > _MOST_LABELS and not is_seat):
            is_measurement[list(numbers)] = True
    return is_measurement


def _culprits(values: Sequence[Hashable], fits: np.ndarray) -> np.ndarray:
    if not fits.all():
        return ~fits
    is_unreadable = np.array([not _is_float(value) for value in values], bool)
    return is_unreadable if is_unreadable.any() else fits


def _is_float(value: Hashable) -> bool:
    try:
        float(str(value))
    except ValueError:
        return False
    return True
