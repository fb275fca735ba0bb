"""Turns a graph into machine code. `program` lists the passes."""

from fastelbo.compiler.program import Program, compile_program, generate_kernel_source

__all__ = ["Program", "compile_program", "generate_kernel_source"]
