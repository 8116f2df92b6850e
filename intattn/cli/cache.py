"""intattn cache"""

import argparse
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..quoting import printable
from ..runtime.loading.entries import CONVERTER_VERSION, Entry, cache_folder, entries
from .common import print_json

DEFAULT_SUBCOMMAND = "list"

_ABANDONED_SECONDS = 24 * 3600  # until then, another process may still be writing an unfinished file
_PRUNED = ("replaced", "outdated", "abandoned")

Item = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(title="actions", metavar="ACTION", dest="action", required=True)
    summaries = {
        "list": "show what is kept, with sizes (the default)",
        "remove": "remove entries; a model is converted again when it is next loaded",
        "prune": "remove entries that are replaced or outdated, and files that were never finished",
    }
    parsers = {name: actions.add_parser(name, help=summary, description=summary) for name, summary in summaries.items()}
    for action in parsers.values():
        action.add_argument("--json", action="store_true", help="print one JSON object")
    parsers["remove"].add_argument("names", nargs="*", metavar="NAME", help="a model or a file, as the list shows it")
    parsers["remove"].add_argument("--all", action="store_true", help="remove every entry")


def run(args: argparse.Namespace) -> int:
    folder = cache_folder()
    items = sorted(_items(folder), key=lambda item: (item["model"] or "", item["file"]))
    if args.action != "list":
        items = [item for item in items if item["state"] in _PRUNED] if args.action == "prune" else _named(items, args)
        for item in items:
            _remove(folder / item["file"])
    total = sum(item["bytes"] for item in items)
    if args.json:
        print_json({"folder": str(folder), "entries" if args.action == "list" else "removed": items, "bytes": total})
        return 0
    rows = [
        [_size(item["bytes"]), *(item[name] or "-" for name in ("model", "weights", "state", "file"))] for item in items
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for size, *cells in rows:
        print(printable("  ".join([size.rjust(widths[0]), *map(str.ljust, cells, widths[1:])]).rstrip()))
    print(printable(f"{_size(total)} {'in' if args.action == 'list' else 'removed from'} {folder}"))
    return 0


def _items(folder: Path) -> Iterator[Item]:
    """Only what this package has written: the folder may hold other things."""
    others = entries(folder)
    for path in folder.glob("*"):
        with suppress(FileNotFoundError):  # another process has removed it
            entry = Entry.at(path) if path.is_file() else None
            if state := _entry_state(entry, others) if entry else _other_state(path):
                header, files = entry and entry.header, path.rglob("*") if path.is_dir() else [path]
                yield {
                    "model": header and header.name,
                    "revision": header and header.revision,
                    "adapter": header and header.adapter and str(header.adapter),
                    "weights": header and header.config.weights,
                    "state": state,
                    "bytes": sum(file.stat().st_size for file in files if file.is_file()),
                    "file": path.name,
                }


def _entry_state(entry: Entry, others: list[Entry]) -> str:
    if entry.is_pickled:
        return "pickled"
    if entry.version < CONVERTER_VERSION:
        return "outdated"
    written = entry.path.stat().st_mtime_ns
    if any(entry.is_replaced_by(other) and other.path.stat().st_mtime_ns > written for other in others):
        return "replaced"
    return "current" if entry.header else "unreadable"


def _other_state(path: Path) -> str | None:
    if path.match(".intattn-*.partial"):
        return "abandoned" if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS else "unfinished"
    return "benchmark" if path.match(f"bench-{'[0-9a-f]' * 32}-*") else None


def _named(items: list[Item], args: argparse.Namespace) -> list[Item]:
    if bool(args.names) == args.all:
        raise argparse.ArgumentError(None, "remove takes either names or --all")
    known = {name for item in items for name in (item["model"], item["file"])}
    if unknown := [name for name in args.names if name not in known]:
        raise ValueError(
            f"the cache has no entry for {unknown[0]!r:.200}, so nothing was removed; `intattn cache` lists them"
        )
    if args.all:
        return [item for item in items if item["state"] != "unfinished"]
    return [item for item in items if item["model"] in args.names or item["file"] in args.names]


def _remove(path: Path) -> None:
    if entry := Entry.at(path):
        entry.remove()
    elif path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _size(count: int) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
