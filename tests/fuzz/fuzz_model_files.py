"""Fuzzes everything between a user's file and a verified graph. Any exception but a QjaxError is a finding.

python tests/fuzz/fuzz_model_files.py CORPUS -max_total_time=120 -rss_limit_mb=2000 -timeout=10
"""

import gzip
import sys
import warnings
from pathlib import Path

import atheris

sys.path[:0] = [str(Path(__file__).parents[1] / folder) for folder in ("", "movement", "tflite")]

with atheris.instrument_imports(include=["qjax.export.tflite", "qjax.export.loading", "qjax.graph"]):
    from qjax import QjaxError
    from qjax.export import loading, tflite


def seeds():
    import numpy as np
    import small_models
    import test_detection
    import test_streaming

    rng = np.random.default_rng(0)
    labelled = {"metadata": {"TFLITE_METADATA": b"1"}, "attachments": {"labels.txt": b"cat"}}
    graphs = [
        small_models.classifier(largest=7, file_type="INT4").replace(**labelled),
        test_detection.detector(rng, "uint8", boxes=4),
        test_streaming.buffers(2),
        test_streaming.counting_loop(),
        test_streaming.delay_line(),
        test_streaming.svdf(rng, "int8", 1),
    ]
    models = [tflite.write(graph) for graph in graphs]
    source = b"/* a */ char m[] = {" + b", ".join(b"0x%02x" % byte for byte in models[2]) + b"};"
    return [*models, source, gzip.compress(models[4])]


def one_input(data):
    try:
        tflite.publish(tflite.read(loading.model_bytes(data)))
    except QjaxError:
        return


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    corpus = Path(sys.argv[1])
    corpus.mkdir(exist_ok=True)
    for index, seed in enumerate(seeds()):
        (corpus / f"seed_{index}").write_bytes(seed)
    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()
