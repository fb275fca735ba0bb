"""A generator of random NumPy programs with views, in-place updates, dtypes and keywords.

Each statement is run in NumPy as it is generated, and discarded if NumPy rejects it.
"""

import random
import re
import warnings

import numpy as np

LATENT_SHAPES = {"z": (4,), "m": (3, 4)}
HEADER = """
import numpy as np
from scipy import special


def add_to(target, value):
    target += value
"""

# `{a}`, `{b}` and `{c}` are variables. Other fields are drawn from OPTIONS.
VIEWS = """
    {a}[{key}] | {a}[{key}] | {a}[{key}, {key}] | {a}.T | {a}.reshape({shape}) | {a}.ravel({order})
    {a}.reshape({shape}, order={order}) | np.reshape({a}, {shape}, copy={flag}) | np.swapaxes({a}, 0, -1)
    np.asarray({a}) | np.asarray({a}, {dtype}) | np.array({a}, copy={flag}, ndmin=2)
    np.ascontiguousarray({a}) | np.asarray({a}, order={order}) | {a}.astype({dtype}, copy=False)
    np.flip({a}, {axis}) | {a}.squeeze() | np.expand_dims({a}, {axis}) | np.atleast_2d({a})
    np.broadcast_to({a}, (3, 4)) | {a}.diagonal() | np.array_split({a}, 2)[1] | np.einsum('ij->ji', {a})
    np.rot90({a}) | np.real({a}) | list({a})[-1] | {a} | np.broadcast_arrays({a}, {b})[0]
    np.moveaxis({a}, 0, -1) | np.diag({a}) | np.nan_to_num({a}, copy={flag})
    np.lib.stride_tricks.sliding_window_view({a}, 2, -1) | np.atleast_1d({a}, {b})[1]
    np.einsum('ii->i', {a})
"""
CONSTRUCTORS = """
    {a}.copy() | {a}.copy({order}) | np.copy({a}) | {a}.flatten({order}) | np.array({a}) | {a}.astype({dtype})
    np.zeros({size}) | np.ones({size}, {dtype}) | np.zeros_like({a}) | np.ones_like({a}, {dtype})
    np.full_like({a}, {operand}) | np.full({size}, {operand}) | np.zeros_like({a}, order={order})
    np.array([{a}, {b}]) | np.stack([{a}, {b}], {axis}) | np.concatenate([{a}, {b}], {axis}, dtype={dtype})
    np.append({a}, {operand}) | np.hstack([{a}, {b}]) | np.vstack([{a}, {b}]) | np.column_stack([{a}, {b}])
    np.insert({a}, 1, {operand}, {axis}) | np.pad({a}, 1, constant_values={number}) | np.tile({a}, 2)
    np.roll({a}, 1, {axis}) | {a}.repeat(2, {axis}) | np.triu({a}) | np.delete({a}, 0, {axis})
    {a}[{indices}] | {a}[..., {indices}] | np.take({a}, [5, -1, 0], {axis}, mode={mode})
"""
ARITHMETIC = """
    {a} {operator} {operand} | {a} {operator} {b} | {number} {operator} {a} | {a} {comparison} {operand}
    -{a} | {a} {comparison} {number} | ({a} > 0.1) {logic} ({b} <= 0.1) | ~{a} | abs({a}) | {a} ** 2
    {unary}({a}) | {unary}({a}) | {binary}({a}, {operand}) | {binary}({a}, {b}, dtype={dtype})
    {a}.round({decimals}) | np.where({a} > 0, {operand}, {operand}) | np.clip({a}, {number}, {operand})
    np.isclose({a}, {operand}) | np.select([{a} > 1, {a} < 0], [{b}, {number}], {number})
    divmod({a}, {operand})[{axis}] | np.piecewise({a}, [{a} < 0], [lambda x: x - {piece}, {number}])
    {binary}.outer({a}, {b}) | {a} @ {b} | {a} @ {b}.T | np.dot({a}, {operand}) | np.outer({a}, {b})
    np.einsum('...i,...i', {a}, {b}) | np.convolve({a}, {b}) | np.kron({a}, {b})
    np.interp({a}, [-1, 0, 2], [3, 1, 2]) | np.polyval([2, 1], {a})
"""
REDUCTIONS = """
    np.{reduction}({a}) | np.{reduction}({a}, {axis}) | np.{reduction}({a}, axis={axis}, keepdims={flag})
    np.{total}({a}, {axis}, {dtype}) | np.{total}({a}, where={b} > 0) | np.{initial}({a}, initial={number})
    np.{initial}({a}, {axis}, where={b} > 0, initial={number}) | {a}.std({axis}, ddof=1) | np.trace({a})
    np.diff({a}, axis={axis}) | np.diff({a}, prepend={number}) | np.ediff1d({a}) | {a}.cumsum({axis}, {dtype})
    np.cumprod({a}, {axis}) | np.sort({a}, {axis}) | {binary}.reduce({a}, {axis}) | np.maximum.accumulate({a})
    np.average({a}, weights={b} > 0) | np.trapezoid({a}) | np.linalg.norm({a})
    np.searchsorted([0, 0.1], {a})
"""
UPDATES = """
    {a} {operator}= {operand} | {a} {operator}= {b} | {a} += {b} | add_to({a}, {operand})
    {a} {logic}= {b} > 0 | add_to({a}[{key}], {operand}) | {a}[{key}] = {operand}
    {a}[{key}] {operator}= {operand} | {a}.sort() | {a}[{key}] = {b}[{key}] | {a}[{key}, {key}] += {operand}
    {a}[{indices}] {operator}= {operand} | {a}[{b} > 0] = {number} | {a}[{key}][{key}] = {operand}
    {a}.fill({operand}) | {a}[...] = {b} | {binary}({b}, {operand}, out={a})
    {binary}({b}, {operand}, out={a}, where={c} > 0) | {unary}({a}, {a})
    {binary}({a}, {b}, {a}, casting='unsafe') | np.add.at({a}, {indices}, {operand})
    np.cumsum({b}, 0, out={a}) | np.sum({b}, 0, None, {a}) | np.clip({a}, {number}, None, {a})
    np.take({b}, [1, 0, 2, 3], -1, out={a}) | np.copyto({a}, {operand}, where={b} > 0)
    np.fill_diagonal({a}, {operand}) | np.matmul({b}, {c}, out={a}) | for row in {a}: row -= {operand}
"""
OPTIONS = {
    "key": "0 | -1 | 1 | : | 1: | :2 | ::2 | ::-1 | ... | None",
    "indices": "[0, 2] | [1, 1, 0] | np.array([[0], [1]]) | np.array([True, False, True, True])",
    "shape": "-1 | -1 | (2, -1) | (-1, 1) | (4, 3) | (2, 3, 2)",
    "size": "4 | (3, 4) | (4, 3) | ()",
    "order": "'C' | 'F' | 'A' | 'K'",
    "flag": "True | False",
    "axis": "0 | -1 | 1 | None",
    "mode": "'wrap' | 'clip'",
    "decimals": "0 | 1 | -1",
    "dtype": "float | float | int | bool | None | np.float32 | np.int8 | np.uint8 | np.int32",
    "number": "0 | 1 | 2 | -3 | 100 | 0.1 | 0.1 | -1.5 | True | np.float32(0.1) | np.int8(3)",
    "operand": "{number} | {c} | {c} | z[1]",
    "piece": "1 | x * x | x.mean()",
    "operator": "+ | + | - | * | * | / | // | %",
    "comparison": "< | <= | > | >= | == | !=",
    "logic": "& | ^",
    "unary": """np.negative | np.square | np.sign | np.floor | np.rint | np.tanh | np.sqrt | np.logical_not
        np.isnan | np.reciprocal | special.expit""",
    "binary": """np.add | np.subtract | np.multiply | np.maximum | np.minimum | np.fmod | np.hypot | np.fmax
        np.logical_or | np.floor_divide""",
    "total": "sum | prod | mean | var | nansum",
    "initial": "sum | prod | max | min",
    "reduction": """sum | mean | prod | var | max | min | argmax | argmin | any | all | ptp | median | nanmax
        nanmean | count_nonzero""",
}


def split_alternatives(text):
    return re.split(r" \| |\n\s*", text.strip())


def make_inputs(seed):
    """Return values for the latents, and data of several dtypes."""
    rng = np.random.default_rng(seed)
    latents = {name: rng.normal(0, 1.5, shape) for name, shape in LATENT_SHAPES.items()}
    return latents, {
        "x": rng.normal(size=(3, 4)).copy(rng.choice(["C", "F"])),
        "dose": rng.choice([0.1, 0.3, -1.5, 2.7], 4).astype(np.float32),
        "counts": rng.integers(-3, 100, 4).astype(rng.choice(["i1", "u1", "i4", "i8"])),
        "flags": rng.random((3, 4)) < 0.5,
    }


def expand_template(template, rng, names):
    def draw_field(match):
        if match[1] in "abc":  # the latest variables are the most likely
            return variables.setdefault(match[1], rng.choice(names + names[-3:]))
        return re.sub(r"{(\w+)}", draw_field, rng.choice(split_alternatives(OPTIONS[match[1]])))

    variables = {}
    return re.sub(r"{(\w+)}", draw_field, template)


def is_well_defined(value):
    """Whether a value is finite, and small enough for exact integer arithmetic."""
    return np.size(value) <= 200 and bool(np.all(np.abs(np.asarray(value, float)) < 1e6))


def run_statements(statements, seed):
    """Return the variables after `statements` in NumPy, or None if one fails or is ill-defined."""
    latents, data = make_inputs(seed)
    namespace = GLOBALS | latents | data
    try:
        with warnings.catch_warnings(action="error"):
            exec("\n".join(statements), namespace)
    except ArithmeticError, AttributeError, IndexError, TypeError, ValueError, Warning:
        return None
    variables = {name: value for name, value in namespace.items() if name not in GLOBALS}
    return variables if all(map(is_well_defined, variables.values())) else None


GLOBALS = {}
exec(HEADER, GLOBALS)


def generate_program(seed, length=8):
    """Return the source of a function `program` that returns all its variables, and their values in NumPy."""
    rng, statements = random.Random(seed), []
    variables = run_statements([], seed)
    inputs = ", ".join(variables)
    while len(statements) < length:
        group = rng.choice([VIEWS, VIEWS, CONSTRUCTORS, ARITHMETIC, ARITHMETIC, REDUCTIONS, UPDATES, UPDATES])
        names = [*LATENT_SHAPES, *variables]
        for _ in range(5):
            statement = expand_template(rng.choice(split_alternatives(group)), rng, names)
            statement = statement if group is UPDATES else f"v{len(statements)} = {statement}"
            if (updated := run_statements([*statements, statement], seed)) is not None:
                statements, variables = [*statements, statement], updated
                break
    body = "".join(f"    {statement}\n" for statement in statements)
    return f"def program({inputs}):\n{body}    return {', '.join(variables)}\n", variables
