"""`tdformer inspect`."""

import json
from typing import Annotated

import typer

from tdformer.cli import flags, printing
from tdformer.cli.reading import LogFile, reads_a_log
from tdformer.support.messages import listed


@reads_a_log
def inspect(
    log: LogFile,
    gamma: Annotated[float, typer.Option(min=0, max=1, help="For the logged return.")] = 0.99,
    as_json: flags.Json = False,
) -> None:
    """Say how a log is understood: its columns, its episodes, their ends, and every assumption."""
    from tdformer.logs.summary import summarise

    found = summarise(log.load(), gamma)
    if as_json:
        typer.echo(json.dumps(found, allow_nan=False))
        return
    by_role: dict[str, list[str]] = {}
    for column, role in found["columns"].items():
        by_role.setdefault(role, []).append(column)
    order = sorted(by_role, key=lambda role: role == "not used")
    printing.table({role: listed(by_role[role], most=40) for role in order})
    labels, error = found["action_labels"], found["logged_return_error"]
    spread = f" ± {error:.4g}" if error else ""
    paid, total = ("costs", "cost") if found["lower_is_better"] else ("rewards", "return")
    terms = f"gamma {gamma:g}" + (", with nothing added at cut-offs" if found["truncated"] else "")
    amounts = {
        paid: "{least:.4g} to {most:.4g}, mean {mean:.4g}".format(**found["rewards"]),
        f"logged {total}": f"{found['logged_return']:.5g}{spread}  ({terms})",
    }
    typer.echo()
    printing.table(
        {
            "state size": len(found["state_columns"]),
            "actions": f"discrete: {listed(labels)}" if labels else found["action_type"] or "none",
            "rows": f"{found['rows']:,}, of which {found['transitions']:,} are transitions",
            "episodes": f"{found['episodes']:,}, in {found['groups']:,} independent groups",
            "lengths": "{least:,} to {most:,}, median {median:,g}".format(**found["lengths"]),
            "ends": f"{found['terminated']:,} terminated, {found['truncated']:,} cut off",
            **(amounts if found["has_reward"] else {"rewards": "none"}),
        }
    )
    for assumption in found["assumptions"]:
        printing.table({"assumed": assumption})
    for caveat in found["warnings"]:
        printing.aside(f"warning [{caveat['code']}]", caveat["message"])
