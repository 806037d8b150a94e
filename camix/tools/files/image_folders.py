"""A folder of images: which of its folders are splits, and whether folders or tables label it.

docs/your-data.md lists the layouts.
"""

import collections
import dataclasses
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePath

import numpy as np

from camix.data.image_files import find_images, folder_classes, labelled_files, subfolders
from camix.data.source import Source, Split
from camix.errors import InputError
from camix.tools.files import label_tables
from camix.tools.files.columns import NOT_NAMED, Columns

Labelled = dict[str, str]  # Each image's class, by its path from the root.
_SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("dev", "val", "valid", "validation"),
    "test": ("test", "testing"),
}


def read(root: Path, layout: str = "auto", columns: Columns = NOT_NAMED) -> Source:
    """The images below `root`, with their classes in the order of their names.

    `layout` is "classes" to take folders as the classes, or "table" to take them from a table.
    """
    root, layout = _unwrapped(root), "table" if columns.label and layout == "auto" else layout
    (images, other_files), folders = find_images(root), _find_splits(root)
    tables = _Tables(root, images, folders, columns)
    home = _unwrapped(folders.get("train", root))
    if folders and len(subfolders(home)) < 2 and (layout == "classes" or not tables.rows(home)):
        has_test = "test" in map(str.lower, subfolders(root))
        if has_test or all(map(_split_named, subfolders(root))):
            raise _no_classes(home)
        home, folders = root, {}  # One of the classes is called "train".

    classes = subfolders(home)
    if layout == "table" or len(classes) < 2:
        splits = tables.splits(folders or {"train": root})
        if not splits.get("train"):
            raise _no_classes(home)
        classes = sorted(set(splits["train"].values()), key=lambda x: x.zfill(20 * x.isdigit()))
    else:
        splits = {"train": _by_folder(root, home, images, classes)}
        if layout == "auto":
            _check_folders_are_classes(home, classes, splits["train"], tables)
        if empty := sorted(set(classes) - set(splits["train"].values())):
            raise InputError(f"{home / empty[0]} holds no images. Fill or remove it.")
        for name in folders.keys() - {"train"}:
            inner = _unwrapped(folders[name], classes)
            is_flat = len(subfolders(inner)) < 2 and not set(subfolders(inner)) & set(classes)
            splits[name] = (
                tables.labels(inner) if is_flat else _by_folder(root, inner, images, classes)
            )

    groups = tables.groups({k: x for own in splits.values() for k, x in own.items()})
    parts = {}
    for name in filter(splits.get, _SPLIT_WORDS):
        files, labels = labelled_files(root, splits[name], classes)
        parts[name] = Split(files, labels, groups=_as_array(groups, files))
    reading = _describe(tables, len(classes), parts, folders, other_files)
    if groups:
        reading += f" A table puts them into {len({*groups.values()}):,} groups."
    return Source(
        parts["train"], classes, parts.get("test"), parts.get("validation"), reading=reading
    )


def groups_in(
    root: Path, images: list[str], classes: Sequence[str], columns: Columns
) -> np.ndarray | None:
    """The images' groups `[N]`, if a table in `root` gives any. Some may be in class folders."""
    homes = ({*classes}.intersection(PurePath(image).parts[:-1]) for image in images)
    labelled = {x: min(home, default=x) for x, home in zip(images, homes, strict=True)}
    return _as_array(_Tables(root, images, {}, columns).groups(labelled), images)


def _as_array(groups: dict[str, str], images: Iterable[str]) -> np.ndarray | None:
    return np.array([groups.get(image, "") for image in images]) if groups else None


def _by_folder(root: Path, home: Path, images: list[str], classes: Sequence[str]) -> Labelled:
    inside = _below(root, home, images)
    found = folder_classes(home, inside.values(), classes)
    return {image: found[rest] for image, rest in inside.items() if rest in found}


@dataclasses.dataclass
class _Tables:
    """The label tables in a set's root and in its splits' folders, read when they are needed."""

    root: Path
    images: list[str]
    folders: dict[str, Path]
    named: Columns
    used: set[str] = dataclasses.field(default_factory=set)

    def rows(self, folder: Path) -> dict[str, label_tables.Entry]:
        """What the tables say of the images in `folder`."""
        found: dict[str, label_tables.Entry] = {}
        for path, scope in self._candidates():
            if not (folder.is_relative_to(scope) or scope.is_relative_to(folder)):
                continue
            images = [*_below(self.root, scope, self.images)]
            rows = label_tables.read_classes(path, images, self.named)
            for image in _below(self.root, folder, rows):
                row = rows[image]._replace(split=rows[image].split or path.stem)
                if found.setdefault(image, row).label != row.label:
                    raise InputError(f"{path} and another table give {image} different classes.")
                self.used.add(str(path.relative_to(self.root)))
        return found

    def labels(self, folder: Path) -> Labelled:
        """The classes of the images in `folder`; nothing if it is unlabelled."""
        try:
            return {image: row.label for image, row in self.rows(folder).items()}
        except label_tables.NoClasses:
            return {}

    def splits(self, folders: dict[str, Path]) -> dict[str, Labelled]:
        """Splits by folder; within the training folder, by a table's name or its split column."""
        splits = {name: self.labels(path) for name, path in folders.items() if name != "train"}
        for image, row in self.rows(folders["train"]).items():
            splits.setdefault(_split_named(row.split) or "train", {})[image] = row.label
        return splits

    def groups(self, labelled: Labelled) -> dict[str, str]:
        """The group of each of these images that a table gives one."""
        found: dict[str, str] = {}
        for path, scope in self._candidates():
            own = {image: labelled[image] for image in _below(self.root, scope, labelled)}
            found |= label_tables.read_groups(path, own, self.named)
        return found

    def _candidates(self) -> Iterator[tuple[Path, Path]]:
        """Each table, with the folder whose images it can mean."""
        for path in label_tables.tables_in(self.root):
            yield path, self.folders.get(_split_named(path.stem) or "", self.root)
        for folder in dict.fromkeys(self.folders.values() or [self.root]):
            inner = [folder / name for name in subfolders(folder)]
            for home in {folder, *inner * (len(inner) == 1)} - {self.root}:
                yield from ((path, folder) for path in label_tables.tables_in(home))


def _check_folders_are_classes(
    home: Path, classes: list[str], labelled: Labelled, tables: _Tables
) -> None:
    """Refuses folders that repeat each other's subfolders, or that a table cuts across."""
    insist = "If its folders are the classes, add --config.data.layout=classes."
    holders: dict[tuple[str, ...], str] = {}
    for name in classes:
        inner = _unwrapped(home / name)
        held = [x for x in subfolders(inner) if not _split_named(x) and find_images(inner / x)[0]]
        for pair in itertools.combinations(held[:100], 2):
            if (first := holders.setdefault(pair, name)) != name:
                raise InputError(
                    f"{first} and {name} in {home} both hold {pair[0]} and {pair[1]}, so they look "
                    f"like splits. Name them train, val and test. {insist}"
                )
    try:
        rows = dataclasses.replace(tables, used=set()).rows(home)
        pairs = {(labelled[image], row.label) for image, row in rows.items() if image in labelled}
        disagrees = len(pairs) > len({folder for folder, _ in pairs})
    except label_tables.UnclearTable:  # It may be notes; but `part_1` and `part_2` are no classes.
        disagrees = len({name.rstrip("0123456789") for name in classes} - {""}) == 1
    except InputError:  # The table is out of date, or has no classes.
        disagrees = False
    if disagrees:
        raise InputError(
            f"Both the folders in {home} and a table there could give the classes. If the table "
            f"does, add --config.data.layout=table. {insist}"
        )


def _no_classes(folder: Path) -> InputError:
    return InputError(
        f"{folder} must hold a folder of images for each class, two or more, or have a table of "
        f"file names and classes, such as labels.csv, that no model has predicted. It has "
        f"{subfolders(folder) or 'none'}."
    )


def _describe(
    tables: _Tables, classes: int, parts: dict[str, Split], folders: dict[str, Path], others: int
) -> str:
    """How the set was read, for the user. `others` counts the files that are no images."""
    sizes = [
        f"{len(split):,} {name} images" + (f" in {folders[name].name}/" if name in folders else "")
        for name, split in parts.items()
    ]
    used = sorted(tables.used)
    origin = f"labelled by {', '.join(used)}" if used else "named by their folders"
    unlabelled = len(tables.images) - sum(map(len, parts.values()))
    skipped = {"unlabelled image": unlabelled, "other file": others - len(used)}
    left = [f"{count:,} {what}{'s' * (count > 1)}" for what, count in skipped.items() if count]
    line = f"Read {tables.root} as {', '.join(sizes)}, of {classes} classes {origin}."
    return line + (f" Skipped {' and '.join(left)}." if left else "")


def _split_named(name: str) -> str | None:
    """The split that a name such as `seg_train`, `TestSet` or `val2017` speaks of."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    stems = {re.sub(r"(?<=...)(set|data|images|labels)$", "", word) for word in words}
    found = [split for split, spellings in _SPLIT_WORDS.items() if stems & set(spellings)]
    return found[0] if len(found) == 1 else None


def _find_splits(root: Path) -> dict[str, Path]:
    """The folder of each split, if one is for training."""
    named = collections.defaultdict(list)
    for name in subfolders(root):
        named[_split_named(name)].append(name)
    found = {}
    for split, words in _SPLIT_WORDS.items():
        names = [name for name in named[split] if name.lower() in words][-1:] or named[split]
        if len(names) > 1 and all(len(subfolders(_unwrapped(root / name))) > 1 for name in names):
            raise InputError(
                f"{' and '.join(names)} in {root} could each be the {split} split. "
                f"Rename the one that is to {split}."
            )
        if len(names) == 1:
            found[split] = root / names[0]
    return found if "train" in found else {}


def _unwrapped(folder: Path, classes: Sequence[str] = ()) -> Path:
    """Inside any folders that only wrap another, as in `seg_train/seg_train/`."""
    inner = subfolders(folder)
    is_wrapper = len(inner) == 1 and inner[0] not in classes and subfolders(folder / inner[0])
    if is_wrapper and not label_tables.tables_in(folder, ".csv", ".tsv"):
        return _unwrapped(folder / inner[0], classes)
    return folder


def _below(root: Path, folder: Path, images: Iterable[str]) -> dict[str, str]:
    """For each of the images that is in `folder`, its path from there."""
    start = "" if folder == root else f"{folder.relative_to(root)}{os.sep}"
    return {image: image.removeprefix(start) for image in images if image.startswith(start)}
