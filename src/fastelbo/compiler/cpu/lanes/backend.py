"""LLVM's part: from emitted code to an object file.

A kernel is optimised while its lane functions are still opaque, pure calls, and they are inlined
afterwards. That keeps the optimiser's work small. It also lets a one-lane kernel have its rows
vectorised whatever it calls: each call names its full-width variant, which may contain branches.
"""

from collections.abc import Callable, Sequence
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from fastelbo.compiler.cpu.lanes.memory import SCRATCH, LanePointer
from fastelbo.compiler.cpu.lanes.registry import LANE_FUNCTIONS, ROUTINES, format_symbol
from fastelbo.compiler.cpu.lanes.values import INT32, Lanes, Scalar, Value, make_vector_type, use_context
from fastelbo.compiler.cpu.processor import Processor
lazy from fastelbo.compiler.cpu.lanes.frontend import KERNEL_PARAMETERS, lower_kernel


class Status(Scalar):
    """What a kernel returns to C."""

    element = INT32


def _add_attributes(target: ir.Function | ir.Argument | ir.CallInstr, *attributes: str) -> None:
    # llvmlite's own `add` knows only some of LLVM's attributes.
    set.update(target.attributes, attributes)


def _define_function(
    module: ir.Module,
    name: str,
    parameters: Sequence[type[Value]],
    result: type[Value] | None,
    emit_body: Callable[..., Any],
    width: int,
    processor: Processor,
) -> ir.Function:
    builder = ir.IRBuilder()
    with use_context(builder, width, processor):
        kind = ir.FunctionType(
            result.get_llvm_type() if result else ir.VoidType(),
            [wrapper.get_llvm_type() for wrapper in parameters],
        )
        function = module.globals.get(name) or ir.Function(module, kind, name)
        _add_attributes(function, "nounwind", '"prefer-vector-width"="512"')
        builder.position_at_end(function.append_basic_block())
        value = emit_body(*(wrapper(x) for wrapper, x in zip(parameters, function.args, strict=True)))
        if result:
            builder.ret(result.coerce(value).llvm)
        else:
            builder.ret_void()
    return function


def _parse_module(module: ir.Module, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    parsed = llvm.parse_assembly(str(module))
    parsed.verify()
    return parsed


def _optimise_module(
    module: llvm.ModuleRef, machine: llvm.TargetMachine, *, loops: bool, tiles: bool
) -> None:
    """Run LLVM's usual passes, letting it vectorise across a loop's steps or a tile's columns as told."""
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization, options.slp_vectorization = loops, tiles
    options.loop_interleaving = False  # it would leave short loops to their scalar remainders
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)


def _find_called_symbols(names: Sequence[str], table: dict[str, Any]) -> list[tuple[str, int]]:
    """The name and width of each symbol that belongs to the table."""
    parts = (name.split(".") for name in names if name.startswith("fastelbo."))
    return [(name, int(width)) for _, name, width in parts if name in table]


def _inline_lane_functions(module: llvm.ModuleRef, machine: llvm.TargetMachine, processor: Processor) -> None:
    library = ir.Module()
    pending = _find_called_symbols([function.name for function in module.functions], LANE_FUNCTIONS)
    while pending:
        for name, width in pending:
            parameters, _, formula = LANE_FUNCTIONS[name]
            function = _define_function(
                library, format_symbol(name, width), parameters, Lanes, formula, width, processor
            )
            function.attributes.add("alwaysinline")
            function.linkage = "linkonce_odr"
        pending = _find_called_symbols(
            [f.name for f in library.functions if f.is_declaration], LANE_FUNCTIONS
        )
    identity = _define_function(
        library, SCRATCH, [LanePointer], LanePointer, lambda start: start, 1, processor
    )
    identity.attributes.add("alwaysinline")
    identity.linkage = "linkonce_odr"
    module.link_in(_parse_module(library, machine))
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options())
    manager = llvm.create_new_module_pass_manager()
    manager.add_sroa_pass()
    manager.add_always_inliner_pass()
    manager.add_global_dead_code_eliminate_pass()
    manager.add_simplify_cfg_pass()
    manager.run(module, passes)


def _describe_calls(module: ir.Module, processor: Processor) -> None:
    """Add attributes to the declarations of the functions that a kernel calls."""
    names = list(module.globals)
    for name, width in _find_called_symbols(names, ROUTINES):
        function = module.globals[format_symbol(name, width)]
        _add_attributes(function, "nounwind", "willreturn", "memory(argmem: readwrite)")
        for argument in function.args:
            if isinstance(argument.type, ir.PointerType):
                _add_attributes(argument, "nocapture")
    if scratch := module.globals.get(SCRATCH):
        scratch.return_value.add_attribute("noalias")
        _add_attributes(scratch, "nounwind", "willreturn", "memory(inaccessiblemem: readwrite)")
    variants = []
    for name, width in _find_called_symbols(names, LANE_FUNCTIONS):
        function = module.globals[format_symbol(name, width)]
        _add_attributes(function, "nounwind", "willreturn", "memory(none)")
        if width == 1:
            arity, lanes = len(function.args), make_vector_type(Lanes.element, processor.width)
            variant = ir.Function(
                module, ir.FunctionType(lanes, [lanes] * arity), format_symbol(name, processor.width)
            )
            mapping = f"_ZGV_LLVM_N{processor.width}{'v' * arity}_{function.name}({variant.name})"
            _add_attributes(function, f'"vector-function-abi-variant"="{mapping}"')
            _add_attributes(variant, "nounwind", "willreturn", "memory(none)")
            variants.append(variant.bitcast(INT32.as_pointer()))
    if variants:
        # Otherwise they are removed as unused before the vectoriser runs.
        variant_array = ir.Constant.literal_array(variants)
        holder = ir.GlobalVariable(module, variant_array.type, "fastelbo_variants")
        holder.initializer, holder.linkage = variant_array, "weak"


def build_kernel(
    source: str, name: str, width: int, processor: Processor, machine: llvm.TargetMachine
) -> tuple[llvm.ModuleRef, list[str]]:
    """Return the optimised module that defines a kernel as `name`, and the routines that it calls."""

    def emit_body(*pointers: Value) -> int:
        lower_kernel(source)(*pointers)
        return 1

    module = ir.Module()
    entry = _define_function(module, name, KERNEL_PARAMETERS, Status, emit_body, width, processor)
    for argument in entry.args:
        argument.add_attribute("noalias")
    _describe_calls(module, processor)
    parsed = _parse_module(module, machine)
    _optimise_module(parsed, machine, loops=width == 1, tiles=False)
    _inline_lane_functions(parsed, machine, processor)
    return parsed, [routine for routine, _ in _find_called_symbols(list(module.globals), ROUTINES)]


def build_routine(name: str, width: int, processor: Processor, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    """Return the optimised module that defines one matrix routine."""
    module = ir.Module()
    parameters, _, emit_body = ROUTINES[name]
    _define_function(module, format_symbol(name, width), parameters, None, emit_body, width, processor)
    parsed = _parse_module(module, machine)
    _optimise_module(parsed, machine, loops=False, tiles=width == 1)
    _inline_lane_functions(parsed, machine, processor)
    return parsed
