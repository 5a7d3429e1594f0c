"""The tables of docs/vllm.md, from the rules in minidist/common/vllm_names.py."""

from minidist.common import vllm_names as vllm

PLACES = {"`LLM`, flags": vllm.ENGINE, "`SamplingParams`": vllm.SAMPLING, "`generate`, `chat`": vllm.CALL}
LAST_COLUMNS = {"spelling": "Ours", "true": "Why", "refused": "Instead"}


def vllm_tables() -> dict[str, str]:
    """Each table, by the name of its marker in the page."""
    tables = {}
    for kind, last_column in LAST_COLUMNS.items():
        rows = [["In", "Name", "Value", last_column], ["---"] * 4]
        for place, rules in PLACES.items():
            for rule in (rule for rule in rules if rule.kind == kind):
                rows.append([place, ", ".join(f"`{name}`" for name in rule.names), _values(rule), rule.note])
        tables[f"vllm {kind}"] = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return tables


def _values(rule: vllm.Rule) -> str:
    if isinstance(rule.values, range):
        return f"Up to {rule.values[-1]}"
    if isinstance(rule.values, tuple):
        return ", ".join(f"`{value}`" for value in dict.fromkeys(map(str, rule.values)))
    if rule.values is vllm.SHORT_NUMBER:
        return "With k, m or g"
    return "Any not above" if rule.kind == "refused" else "Any"
