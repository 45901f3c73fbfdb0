"""Find the passages of a file that a search may mean."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from rapidfuzz import fuzz, process
from rapidfuzz.distance import Indel

from midstream.gadgets._edit.lines import Lines

LEAST_SIMILARITY = 0.8
_VOTING_LINES = 30
_PROBING_LINES = 6
_FINALISTS = 8
# Comparing two texts takes time in the product of their lengths.
_LONGEST_FUZZY_SEARCH = 20_000


class Passage(NamedTuple):
    """A run of a file's lines, counted among those that are not blank."""

    start: int
    stop: int
    similarity: float = 1.0


def occurrences(part: str, text: str) -> Iterator[int]:
    """Every offset of `part`, overlaps included."""
    offset = text.find(part)
    while offset >= 0:
        yield offset
        offset = text.find(part, offset + 1)


def equal_passages(file: Lines, keys: list[str]) -> list[Passage]:
    size = len(keys)
    return [
        Passage(start, start + size)
        for start, said in enumerate(file.keys)
        if size and said == keys[0] and file.keys[start : start + size] == keys
    ]


def similar_passages(file: Lines, keys: list[str]) -> list[Passage]:
    """The best passage first, however poor, then any other that could as well be meant."""
    wanted = "\n".join(keys)
    if not file.keys or not keys or len(wanted) > _LONGEST_FUZZY_SEARCH:
        return []

    def measure(start: int, stop: int, floor: float = 0) -> Passage:
        start, stop = max(start, 0), min(stop, len(file.keys))
        text = "\n".join(file.keys[start:stop])[: 2 * len(wanted)] if start < stop else ""
        return Passage(start, stop, Indel.normalized_similarity(wanted, text, score_cutoff=floor))

    def fit(passage: Passage) -> Passage:
        """Move the ends, since the search may have left lines out or made some up."""
        # A long search is costly to measure, and a line or two cannot rescue it.
        while len(wanted) < 2_000 or passage.similarity > LEAST_SIMILARITY - 0.05:
            start, stop, floor = passage
            moved = [measure(start + step, stop, floor) for step in (-1, 1, -2, 2)]
            moved += [measure(start, stop + step, floor) for step in (-1, 1, -2, 2)]
            best = max(moved, key=_similarity)
            if best.similarity <= passage.similarity:
                break
            passage = best
        return passage

    rough = [measure(start, start + len(keys)) for start in sorted(_likely_starts(file, keys))]
    rough.sort(key=_similarity, reverse=True)
    fitted = sorted({fit(passage) for passage in rough[:_FINALISTS]})
    best = max(fitted, key=_similarity)
    return [best, *(passage for passage in fitted if _rivals(passage, best))]


def misfit(file: Lines, passage: Passage, keys: list[str]) -> int:
    """How many characters a passage has that `keys` lack, and the reverse."""
    return Indel.distance("\n".join(keys), "\n".join(file.keys[passage.start : passage.stop]))


def _similarity(passage: Passage) -> float:
    return passage.similarity


def _rivals(other: Passage, best: Passage) -> bool:
    if other.start == best.start or other.stop == best.stop:
        return False
    # A passage just short of the threshold casts doubt on one just past it.
    if 1 - other.similarity <= 2 * (1 - best.similarity):
        return True
    # Any long passage resembles itself moved by a line, so one that overlaps must be that close to count.
    return other.similarity >= LEAST_SIMILARITY and (other.stop <= best.start or best.stop <= other.start)


def _likely_starts(file: Lines, keys: list[str]) -> set[int]:
    """A few places worth measuring: measuring every one is what makes a miss slow."""
    places = defaultdict(list)
    for place, said in enumerate(file.keys):
        places[said].append(place)
    known = sorted((len(places[said]), step) for step, said in enumerate(keys) if said in places)
    votes = Counter(place - step for _, step in known[:_VOTING_LINES] for place in places[keys[step]])
    starts = {start for start, _ in votes.most_common(2 * _FINALISTS)}
    # The lines that the file lacks cast no vote, so they look for their likes.
    probes = sorted(range(len(keys)), key=lambda step: (keys[step] in places, -len(keys[step])))
    distinct = list(places)
    for step in probes[:_PROBING_LINES]:
        for said, _, _ in process.extract(keys[step], distinct, scorer=fuzz.ratio, limit=4):
            starts.update(place - step for place in places[said][:3])
    return starts
