"""The tables of docs/vllm.md, from the rules in minidist/common/vllm_names.py."""

from minidist.common import vllm_names as vllm

PLACES = {"": vllm.ENGINE, "In `SamplingParams`: ": vllm.SAMPLING, "In a call: ": vllm.CALL}
LAST_COLUMNS = {"spelling": "Ours", "true": "Why", "refused": "Instead"}


def vllm_tables() -> dict[str, str]:
    """Each table, by the name of its marker in the page."""
    tables = {}
    for kind, last_column in LAST_COLUMNS.items():
        rows = [["vLLM's", last_column], ["---"] * 2]
        for place, rules in PLACES.items():
            for rule in (rule for rule in rules if rule.kind == kind):
                names = ", ".join(f"`{name}`" for name in rule.names)
                rows.append([place + names + _values(rule), rule.note])
        tables[f"vllm {kind}"] = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return tables


def _values(rule: vllm.Rule) -> str:
    if isinstance(rule.values, range):
        return f" up to {rule.values[-1]}"
    if isinstance(rule.values, tuple) and rule.values is not vllm.EITHER:
        return " as " + ", ".join(f"`{value}`" for value in dict.fromkeys(map(str, rule.values)))
    return " with k, m or g" if rule.values is vllm.SHORT_NUMBER else ""
