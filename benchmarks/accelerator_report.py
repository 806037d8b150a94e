"""The tables of docs/performance.md, from what `accelerator.py` has saved."""

from typing import Any

import run


def markdown(saved: dict[str, Any]) -> str:
    """A section for each kind of stage that has a result, and a line for each that failed."""

    def results(kind: str) -> dict[str, Any]:
        own = {name: x for name, x in saved["stages"].items() if name.partition("/")[0] == kind}
        return {name.partition("/")[2]: x["result"] for name, x in own.items() if "result" in x}

    parts = [run.describe(saved["machine"]) + "."]
    if saved["small"]:
        parts.append("These are tiny models on noise. Their figures say nothing of speed.")
    parts += [f"`pytest -m accelerator`: {line}." for line in results("tests").values()]
    if found := results("speed"):
        parts.append(run.speed_table(found))
    for found in results("airbench").values():
        rows = [
            [x["method"], *_percent(x, "accuracy"), f"{float(x['seconds']):.1f}"]
            for x in found["runs"]
        ]
        parts.append(run.table(["Recipe", "Accuracy %", "Seconds in its run"], rows))
        parts += [f"The whole command took {x:.1f} s {how}." for how, x in found["seconds"].items()]
    for largest in results("repeat").values():
        how = f"differ by up to {largest:.1e}" if largest else "are identical"
        parts.append(f"The test logits of two runs of one seed {how}.")
    if found := results("agreement"):
        rows = [[name, of, f"{x:.0e}"] for name, each in found.items() for of, x in each.items()]
        parts.append(run.table(["Case", "Of", "Relative error from the CPU"], rows))
    if found := results("profile"):
        rows = [
            [name, ", ".join(f"`{op[:40]}` {share:.0%}" for op, share in [*each.items()][:5])]
            for name, each in found.items()
        ]
        parts.append(run.table(["Case", "Largest shares of the step"], rows))
    for runs in results("paper").values():
        rows = [
            [each["method"], each["seed"], *_percent(each, *_COLUMNS.values())] for each in runs
        ]
        parts.append(run.table(["Model", "Seed", *_COLUMNS], rows))
        parts.append(f"That table took {saved['stages']['paper']['seconds']:.0f} s in all.")
    failed = {name: x["failure"] for name, x in saved["stages"].items() if "failure" in x}
    return "\n\n".join([*parts, *(f"{name} failed. {why}" for name, why in failed.items())]) + "\n"


def _percent(row: dict[str, str], *keys: str) -> list[str]:
    return [f"{100 * float(row[key]):.2f}" for key in keys]


_COLUMNS = {"Accuracy %": "accuracy", "ECE %": "ece", "Scaled ECE %": "scaled_ece"}
