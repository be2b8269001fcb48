"""The doctor's report, for people and for programs."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from .._base.text import byte_size, counted, listed, printable, table
from .all_reduce import Timing
from .checks import Finding, grouped, hosts_of
from .facts import Facts
from .paths import PathFacts


@dataclass
class DoctorReport:
    launcher: str | None = None
    reason: str = "its variables cannot be used"
    world_size: int | None = None
    ranks: list[Facts] = field(default_factory=list)  # only this one, unless they connected
    leaders: dict[int, list[int]] = field(default_factory=dict)  # by the path's index, where known
    all_reduce: Timing | str | None = "the ranks are not connected"  # or why there is no timing
    findings: list[Finding] = field(default_factory=list)

    def json(self) -> str:
        """On one line, because ranks that cannot connect print one each."""
        timing = self.all_reduce
        return json.dumps(
            {
                "ok": not self.findings,
                "launcher": self.launcher,
                "reason": self.reason,
                "world_size": self.world_size,
                "ranks": list(map(_rank, self.ranks)),
                "paths": list(self._paths()),
                "products": list(self._products()),
                "all_reduce": asdict(timing) if isinstance(timing, Timing) else None,
                "versions": self._versions(),
                "features_off": self._features_off(),
                "findings": list(map(asdict, self.findings)),
            }
        )

    def text(self) -> str:
        # The reports of ranks that cannot connect come out mixed.
        label = "" if len(self.ranks) == self.world_size else f"{self.ranks[0].host}: "
        return "\n".join(printable(label + line) for line in self._lines())

    def _lines(self) -> Iterator[str]:
        yield f"Launcher: {self.launcher or 'unknown'}, because {self.reason}."
        if len(self.ranks) != self.world_size:
            yield "This is what one rank sees by itself."
        yield ""
        rows = list(map(_rank, self.ranks))
        yield from _table([list(rows[0]), *(list(row.values()) for row in rows)])
        yield ""
        paths = [["path", "free", "type", "seen by"]]
        for path in self._paths():
            for group in path["groups"]:
                seen = listed(group["hosts"]) + ("" if group["exists"] else " (does not exist)")
                seen += " (sharing not known)" if path["sharing"] == "unknown" else ""
                free = "" if group["free_bytes"] is None else byte_size(group["free_bytes"])
                paths.append([group["path"], free, group["type"], seen])
        yield from _table(paths)
        yield ""
        times = [product["seconds"] * 1e3 for product in self._products() if product["seconds"]]
        if times:
            yield f"Product on {counted(len(times), 'GPU')}: {min(times):.1f} to {max(times):.1f} ms."
        timing = self.all_reduce
        if isinstance(timing, Timing):
            small = f"{timing.latency_seconds * 1e3:.2f} ms for one number"
            large = f"{byte_size(timing.bytes)} in {timing.seconds * 1e3:.1f} ms"
            how = f"{timing.backend} over {timing.network}" if timing.network else timing.backend
            yield f"All-reduce ({how}): {small}; {large}, {byte_size(timing.bytes_per_second)}/s."
        else:
            yield f"All-reduce: not measured ({timing})."
        versions = (f"{name} {' or '.join(seen)}" for name, seen in self._versions().items())
        yield f"Versions: {', '.join(versions)}"
        yield from self._features_off()
        yield ""
        for finding in self.findings:
            yield f"PROBLEM [{finding.check}] on {listed(finding.hosts)}: {finding.problem}"
            yield f"  Remedy: {finding.remedy}"
        yield f"{len(self.findings)} problem(s) found." if self.findings else "No problems found."

    def _paths(self) -> Iterator[dict[str, Any]]:
        for index, first in enumerate(self.ranks[0].paths):
            leaders = self.leaders.get(index) if len(self.ranks) == self.world_size else None
            groups = grouped(self.ranks, lambda rank: leaders[rank.rank] if leaders else rank.node).values()  # noqa: B023
            places = [_place(hosts_of(group), group[0].paths[index]) for group in groups]
            if not leaders:
                sharing = "unknown"
            elif len(places) == 1:
                sharing = "shared"
            elif all(len(place["hosts"]) == 1 for place in places):
                sharing = "separate"
            else:
                sharing = "mixed"
            yield {"path": first.path, "sharing": sharing, "groups": places}

    def _products(self) -> Iterator[dict[str, Any]]:
        for rank in self.ranks:
            for product in rank.products:
                yield {"host": rank.host, **asdict(product)}

    def _features_off(self) -> list[str]:
        return list(dict.fromkeys(sentence for rank in self.ranks for sentence in rank.features_off))

    def _versions(self) -> dict[str, dict[str, list[str]]]:
        """For each library, the hosts that have each version."""
        versions: dict[str, dict[str, list[str]]] = {}
        for rank in self.ranks:
            for name, version in rank.versions.items():
                hosts = versions.setdefault(name, {}).setdefault(version, [])
                if rank.host not in hosts:
                    hosts.append(rank.host)
        return versions


def _rank(rank: Facts) -> dict[str, Any]:
    return {
        "rank": rank.rank,
        "host": rank.host,
        "local_rank": rank.local_rank,
        "address": rank.address,
        "cpus": rank.cpus.share,
        "device": rank.device.device if rank.device else None,
        "visible_gpus": rank.gpus,
    }


def _place(hosts: Sequence[str], at: PathFacts) -> dict[str, Any]:
    return {"hosts": hosts, "path": at.path, "exists": at.exists, "free_bytes": at.free, "type": at.kind}


def _table(rows: Sequence[Sequence[object]]) -> list[str]:
    def cell(value: object) -> str:
        if isinstance(value, list):
            value = ",".join(value)
        return "-" if value in (None, "") else str(value)

    return table(map(cell, row) for row in rows)
