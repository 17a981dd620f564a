"""Runs many small array operations in one native call, so that XLA has nothing to compile for them.

On a CPU, XLA spends as long on a fusion of scalars as on a large one, and a net has hundreds that prepare
its weights and scales. Here their jaxpr becomes instructions for kernels/interpreter.h, and the formulas
stay in Python. `translation` reads the jaxpr, `builder` makes the instructions, `layout` orders them and
plans their memory, and `calls` hands them to XLA.
"""
