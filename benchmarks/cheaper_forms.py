"""What the forms that `compile` chooses save, by Vela's estimates.

Run it as `python benchmarks/cheaper_forms.py [FILE.tflite ...]`. Without files it takes the tests' slow layers. The
files are not run on the emulator here; `compile` does that.
"""

import sys
from pathlib import Path

import qjax
from qjax import export
from qjax.export.ethos_u.building import build_for_figures

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from support.slow_layers import LAYERS, U55, U85


def main(paths):
    cases = [(Path(path).stem, target, export.load(path)) for path in paths for target in (U55, U85)]
    cases = cases or [(name, target, graph()) for name, (target, graph) in LAYERS.items()]
    print("| Model | Target | Cycles as it is | With the forms | Greatest saving |")
    print("|---|---|--:|--:|---|")
    for name, target, graph in cases:
        compiled = build_for_figures(graph, qjax.target(target), {})
        before = compiled.cycles + compiled.revision.saved_cycles
        greatest = "".join(f"{saving.op}: {saving.message}" for saving in compiled.savings[:1])
        print(f"| {name} | {target} | {before:,} | {compiled.cycles:,} | {greatest} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
