from jobs.store import Manifest, Run
from jobs.store.base import unique_name
from jobs.store.chunks import Tier
from jobs.store.directories import begin_run, make_folders
from jobs.store.leases import WorkerId
from jobs.store.schema import to_batch


def new_run(directory, rows):
    """With all its rows in one chunk."""
    manifest = Manifest(
        id=unique_name(),
        began="2027-01-01",
        tiers=[Tier(0, 0, rows, 1)],
        input_rows=rows,
        rows=rows,
        samples=1,
        arguments=[],
        **dict.fromkeys(("fingerprint", "platform", "input_contents", "working_directory", "command"), ""),
        **{name: {} for name in ("settings", "asked", "versions", "code", "weights", "data")},
    )
    begin_run(directory, manifest)
    make_folders(run := Run.open(directory))
    return run


def join(run):
    """A live worker on another machine."""
    worker = WorkerId.new(lease_seconds=3600)._replace(machine="elsewhere")
    run.leases.renew(worker)
    return worker


def batch(*rows, **fields):
    return to_batch(
        {"row": rows, "sample": [0] * len(rows)} | {k: [v] * len(rows) for k, v in fields.items()}
    )


def texts(run):
    return [record["text"] for record in run.records(["text"])]
