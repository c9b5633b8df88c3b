"""`verify`."""

import dataclasses
import json
import sys
from typing import Annotated

import typer

from moejax.cli.common import AsJson, Revision, progress_bar
from moejax.sizes import size


def verify(
    store: Annotated[str, typer.Argument(help="A split store: a folder or a hub id.")],
    revision: Revision = None,
    as_json: AsJson = False,
) -> None:
    """Check every byte of a store against its checksum. A damaged one exits with status 1."""
    from moejax.store import verification
    from moejax.store.hub import locate_store

    folder = locate_store(store, revision)
    with progress_bar() as progress:
        verdict = verification.verify(folder, progress)
    if as_json:
        summary = {"path": str(folder), "ok": not verdict.damaged, "checksums": verdict.version > 1}
        print(json.dumps(summary | dataclasses.asdict(verdict)))
    else:
        for name in verdict.edited:
            print(f"edited: {name}")
        for note in verdict.notes:
            print(f"note: {note}")
        if not verdict.damaged:
            print(f"no damage found in {verdict.files} files, {size(verdict.bytes)}")
    for name, problem in verdict.damaged.items():
        print(f"damaged: {name} {problem}", file=sys.stderr)
    if verdict.damaged:
        print(f"error: the store {folder} is damaged; {verdict.remedy}", file=sys.stderr)
        raise typer.Exit(1)
