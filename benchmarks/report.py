"""Measurements as Markdown, and their sections in docs/performance.md."""

import importlib.metadata
import platform
import re
from typing import NamedTuple

import threadpoolctl


class Target(NamedTuple):
    description: str
    measured: str
    target: str
    met: bool


class Section(NamedTuple):
    targets: list[Target]
    table: str


def format_number(value):
    """Three significant digits, or all that lie before the point."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}" if value >= 0.1 else f"{value:.3f}"


def format_microseconds(seconds):
    return format_number(1e6 * seconds)


def format_ratio(ratio):
    return f"{format_number(ratio)}x"


def format_speedup(ratio):
    """A ratio of speeds, in bold where fastelbo loses."""
    return format_ratio(ratio) if ratio >= 1 else f"**{format_ratio(ratio)}**"


def check_minimum(description, value, target, unit="x"):
    return Target(description, f"{format_number(value)}{unit}", f"at least {target:g}{unit}", value >= target)


def check_maximum(description, value, target, unit):
    return Target(description, f"{format_number(value)}{unit}", f"at most {target:g}{unit}", value <= target)


def format_table(header, rows):
    """The first column is aligned left, and the others right."""
    lines = [header, ["---"] + ["---:"] * (len(header) - 1), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def format_targets(targets):
    rows = [[*target[:3], "met" if target.met else "**missed**"] for target in targets]
    return format_table(["what", "measured", "target", "result"], rows)


def describe_environment(data_directory):
    """One paragraph on the machine, the versions and the data."""
    import cpuinfo  # in the bench extra, without which the tests import this module

    cpu = cpuinfo.get_cpu_info()
    vectors = next((flag for flag in ("avx512f", "avx2", "asimd") if flag in cpu.get("flags", ())), "unknown")
    blas = sorted(
        {
            f"{pool['internal_api']} for {pool.get('architecture', 'this CPU')}"
            for pool in threadpoolctl.threadpool_info()
            if pool["user_api"] == "blas"
        }
    )
    names = ("fastelbo", "numba", "numpy", "numpyro", "jax", "stanli", "pymc")
    found = {name: next(iter(importlib.metadata.distributions(name=name)), None) for name in names}
    versions = ", ".join(f"{name} {package.version}" for name, package in found.items() if package)
    return (
        f"Measured on {cpu['count']} cores of {cpu.get('brand_raw', cpu['arch'])} "
        f"(vectors: {vectors}; BLAS: {', '.join(blas)}),\n"
        f"with Python {platform.python_version()}, {versions}.\n"
        f"Data: {'posteriordb where it has them, otherwise simulated' if data_directory else 'simulated'}."
    )


def write_section(page, name, text):
    """Replace what lies between `<!-- name -->` and `<!-- /name -->` in the file `page`."""
    start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
    block = f"{start}\n{text}\n{end}"
    content, count = re.subn(f"{start}.*?{end}", lambda _: block, page.read_text("utf-8"), flags=re.DOTALL)
    if count != 1:
        raise ValueError(f"{page} must hold {start} and {end} once each")
    page.write_text(content, "utf-8")
