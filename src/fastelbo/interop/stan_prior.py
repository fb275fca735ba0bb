"""Derives an approximation of a Stan program's prior from its text. It only selects starting points."""

import re

_COMMENT = re.compile(r'"[^"\n]*"|//[^\n]*|/\*.*?\*/', re.DOTALL)
_BLOCK_HEADER = re.compile(r"\s*((?:transformed\s+|generated\s+)?\w+)\s*\{")
_INDEXED_NAME = r"(?P<name>\w+)\s*(?:\[[^;~]*?\]\s*)*"
_TILDE_STATEMENT = re.compile(rf"(?:\w+\s*\(\s*)??{_INDEXED_NAME}'?\)?\s*~[^;]*;")
_TARGET_STATEMENT = re.compile(r"\btarget\s*\+=\s*(?:\w+_lu?pdf\s*\(\s*(?P<name>\w+))?[^;]*;")
_DECLARED_NAME = re.compile(r"(\w+)\s*[;,]")
_MULTIMODAL_CALL = re.compile(r"\b(?:\w*ode_\w+|dae\w*|matrix_exp\w*|sin|cos)\s*\(|\bexp\s*\(\s*-")


def split_blocks(text: str) -> dict[str, str]:
    """Return the body of each block by name, without comments."""
    text = _COMMENT.sub(lambda match: '""' if match[0].startswith('"') else " ", text)
    blocks, position = {}, 0
    while header := _BLOCK_HEADER.match(text, position):
        depth = 1
        for brace in re.compile(r"[{}]").finditer(text, header.end()):
            depth += 1 if brace[0] == "{" else -1
            if not depth:
                break
        else:
            return {}
        blocks[" ".join(header[1].split())], position = text[header.end() : brace.start()], brace.end()
    return blocks


def has_nonlinear_dynamics(text: str) -> bool:
    """Whether the density involves a differential equation, an oscillation or an exponential decay."""
    blocks = split_blocks(text)
    names = "functions", "transformed parameters", "model"
    return any(_MULTIMODAL_CALL.search(blocks.get(name, "")) for name in names)


def list_prior_programs(text: str) -> list[str]:
    """Return programs with only the density statements on parameters, the cheapest to evaluate first."""
    blocks = split_blocks(text)
    if "model" not in blocks:
        return []
    parameters = set(_DECLARED_NAME.findall(blocks.get("parameters", "")))
    for pattern in _TILDE_STATEMENT, _TARGET_STATEMENT:
        blocks["model"] = pattern.sub(lambda x: x[0] if x["name"] in parameters else ";", blocks["model"])
    omissions = {"generated quantities", "transformed parameters"}, {"generated quantities"}
    return [
        "\n".join(f"{name} {{{body}}}" for name, body in blocks.items() if name not in omitted)
        for omitted in omissions
    ]
