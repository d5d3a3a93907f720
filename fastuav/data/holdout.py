"""Choosing validation images from a data set that has none, with related images kept on one side."""

import hashlib
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fastuav.data.dataset import Sample
from fastuav.data.groups import Groups, Link
from fastuav.data.similarity import Thumbnails

HELD_OUT_SHARE = 0.2
MAX_HELD_OUT = 2000

_MAX_STRETCH = 500
_VISDRONE_NAME = re.compile(r"(\d{7})_(\d{5})_d_(\d{7})")
_ROBOFLOW_SUFFIX = re.compile(r"\.rf\.[0-9a-f]+$")
_NUMBER = re.compile(r"\d+")
_LAST_NUMBER = re.compile(r"(.*?)(\d*)(\D*)", re.DOTALL)


class HoldOut(NamedTuple):
    train: list[Sample]
    val: list[Sample]
    grouping: str
    """What was kept together, in words for the user."""


def hold_out(samples: Sequence[Sample]) -> HoldOut:
    """Split two or more images. Whole sequences are held out where they fit, and else stretches of them."""
    count, thumbnails = len(samples), Thumbnails(samples)
    by_content, by_name = thumbnails.links(), _name_links(samples, thumbnails)
    related, target = Groups(count, by_content + by_name), _target(count)
    scenes = Groups(count, by_content).roots()

    def longest_stretch(index: int) -> int:
        return min(math.ceil(related.size(index) / 4), int(1.25 * target), _MAX_STRETCH)

    groups, chosen = related, _choose(samples, related, [], lambda _: 1)
    for cuts_scenes in (False, True):  # names may mean nothing, so their links are the first to be cut
        if 2 * len(chosen) < target:
            groups, links = Groups(count, [] if cuts_scenes else by_content), by_name
            if cuts_scenes:
                pairs = sorted({*thumbnails.neighbours(scenes), *(link[1:] for link in by_content)})
                links = links + [Link(c, *pair) for c, pair in zip(thumbnails.closeness(pairs), pairs, strict=True)]
            for link in sorted(links, key=lambda link: -link.strength):
                groups.join(link.first, link.second, longest_stretch(link.first))
            chosen = _choose(samples, groups, links, longest_stretch)
    chosen = chosen or {count - 1}

    sizes = {root: size for root, size in Counter(groups.roots().tolist()).items() if size > 1}
    grouping = "No images are related, by content or by name."
    if sizes:
        largest, alike = max(sizes, key=sizes.__getitem__), len({index for link in by_content for index in link[1:]})
        grouping = (
            f"Related images stay on one side: {alike:,} look like another, and with numbered names,"
            f" {sum(sizes.values()):,} form {len(sizes):,} groups; the largest has {sizes[largest]:,}, such as"
            f" {samples[largest].path.name}."
        )
    if any((link.first in chosen) != (link.second in chosen) for link in by_content):
        grouping += " A scene had to be cut into stretches, so expect lower scores on other flights."
    return HoldOut(*partition(samples, chosen), grouping)


def version_1_hold_out(samples: Sequence[Sample]) -> tuple[list[Sample], list[Sample]]:
    """The split of runs in format version 1, which did not store it. It goes by names alone, and must not change."""
    target, stems = _target(len(samples)), [sample.path.stem for sample in samples]
    family = re.compile(r"\d{7}(?=_\d{5}_d_\d{7})|.+(?=\.rf\.[0-9a-f]+$)")
    families = [match[0] if (match := family.match(stem)) else stem for stem in stems]
    for keys in (families, stems, [str(index) for index in range(len(samples))]):
        chosen, count = set(), 0
        for key, size in sorted(Counter(keys).items(), key=lambda item: _shuffled(item[0])):
            if count < target and count + size <= 1.25 * target:
                chosen.add(key)
                count += size
        if 2 * count >= target:
            break
    return partition(samples, {index for index, key in enumerate(keys) if key in chosen})


def partition(samples: Sequence[Sample], chosen: set[int]) -> tuple[list[Sample], list[Sample]]:
    """The samples that are not at the `chosen` indices, and those that are."""
    return [sample for index, sample in enumerate(samples) if index not in chosen], [samples[i] for i in sorted(chosen)]


def _target(count: int) -> int:
    return min(max(1, round(HELD_OUT_SHARE * count)), MAX_HELD_OUT)


def _shuffled(name: str) -> bytes:
    """A sort key that looks random, and is the same on every machine."""
    return hashlib.sha256(os.fsencode(name)).digest()


def _name_links(samples: Sequence[Sample], thumbnails: Thumbnails) -> list[Link]:
    """Link each image to the next of its folder whose name differs only in its last number.

    Where that leaves most alone, as a time does in DJI_20240501120003_0007_T, any of the numbers may differ.
    """
    stems = [_ROBOFLOW_SUFFIX.sub("", sample.path.stem) for sample in samples]
    patterns: dict[Hashable, list[int]] = {}
    for index, sample in enumerate(samples):
        patterns.setdefault((sample.path.parent, _NUMBER.sub("/", stems[index])), []).append(index)
    sequences: dict[Hashable, list[tuple[list[int], int]]] = {}
    for pattern, indices in patterns.items():
        names = {stems[index]: _sequence_name(stems[index]) for index in indices}
        is_one = 2 * len(set(names.values())) > len(names)
        for index in indices:
            numbers = list(map(int, _NUMBER.findall(stems[index])))
            sequences.setdefault((pattern, is_one or names[stems[index]]), []).append((numbers, index))
    steps = [step for frames in sequences.values() for step in pairwise(sorted(frames))]
    pairs = [(first, second) for (_, first), (_, second) in steps]
    # Roboflow's variations of one image are parted last. Between equal correlations, the names decide.
    bonuses = (2 if number == next_number else 0.01 for (number, _), (next_number, _) in steps)
    return [
        Link(correlation + bonus, *pair)
        for pair, correlation, bonus in zip(pairs, thumbnails.closeness(pairs), bonuses, strict=True)
    ]


def _sequence_name(stem: str) -> tuple[str, str]:
    """What stands before and after the number of the frame."""
    if match := _VISDRONE_NAME.fullmatch(stem):
        return match[1], ""
    match = _LAST_NUMBER.fullmatch(stem)
    assert match
    return match[1], match[3]


def _choose(
    samples: Sequence[Sample], groups: Groups, links: Sequence[Link], longest_stretch: Callable[[int], int]
) -> set[int]:
    """Whole groups of about the target's size together, which leave training at least half of each class."""
    roots: list[int] = groups.roots().tolist()
    members: dict[int, list[int]] = {}
    for index, root in enumerate(roots):
        members.setdefault(root, []).append(index)
    cuts = Counter(roots[index] for link in links if roots[link.first] != roots[link.second] for index in link[1:])

    def best_separated_first(group: list[int]) -> tuple[float, bytes]:
        return cuts[roots[group[0]]] / len(group), _shuffled(min(samples[index].path.stem for index in group))

    order = sorted(members.values(), key=best_separated_first)
    target, chosen = _target(len(samples)), set[int]()

    def objects(indices: Iterable[int]) -> dict[int, int]:
        class_ids, counts = np.unique(np.concatenate([samples[i].class_ids for i in indices]), return_counts=True)
        return dict(zip(class_ids.tolist(), counts.tolist(), strict=True))

    spare = {class_id: total // 2 for class_id, total in objects(range(len(samples))).items()}

    def take(candidates: Iterable[list[int]], enough: float, limit: float) -> None:
        for group in candidates:
            if len(chosen) < enough and len(chosen) + len(group) <= limit and group[0] not in chosen:
                taken = objects(group)
                if (taken or chosen) and all(count <= spare[class_id] for class_id, count in taken.items()):
                    chosen.update(group)
                    spare.update({class_id: spare[class_id] - count for class_id, count in taken.items()})

    # A short piece of a sequence has as many training frames next to it as a long one, so it is a last resort.
    take((group for group in order if 2 * len(group) >= longest_stretch(group[0])), target, 1.25 * target)
    take(sorted(order, key=lambda group: abs(len(group) - target)), target / 2, min(2 * target, len(samples) - 1))
    return chosen
