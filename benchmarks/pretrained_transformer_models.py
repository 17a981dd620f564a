"""Three pretrained transformers in plain JAX, with the data that they are calibrated and scored on."""

import dataclasses
import itertools
import re
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file

SIDE, TOKENS, HEAD_SIZE = 224, 32, 64


@dataclasses.dataclass(frozen=True)
class Case:
    apply: Callable
    params: dict
    calibration: tuple
    scored: tuple


def dense(p, x):
    return x @ p["weight"].T + p["bias"]


def norm(p, x, epsilon):
    centred = x - x.mean(-1, keepdims=True)
    return centred / jnp.sqrt(jnp.square(centred).mean(-1, keepdims=True) + epsilon) * p["weight"] + p["bias"]


def attention(p, x, mask=None):
    q, k, v = (dense(p[name], x).reshape(*x.shape[:2], -1, HEAD_SIZE) for name in ("query", "key", "value"))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / np.sqrt(HEAD_SIZE)
    if mask is not None:
        scores = jnp.where(mask[:, None, None, :], scores, jnp.finfo(scores.dtype).min)
    return dense(p["out"], jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v).reshape(x.shape))


def mlp(p, x):
    return dense(p["fc2"], jax.nn.gelu(dense(p["fc1"], x), approximate=False))


def class_token(p, images, epsilon):
    """A pre-norm vision transformer. DINOv2 also scales each branch."""
    kernel = p["patches"]["weight"]
    patches = jax.lax.conv_general_dilated(
        images, kernel, kernel.shape[2:], "VALID", dimension_numbers=("NHWC", "OIHW", "NHWC")
    )
    x = (patches + p["patches"]["bias"]).reshape(len(images), -1, len(kernel))
    x = jnp.concatenate([jnp.broadcast_to(p["token"], (len(x), 1, x.shape[2])), x], axis=1) + p["positions"]
    for block in p["blocks"]:
        x += block.get("scale1", 1) * attention(block, norm(block["norm1"], x, epsilon))
        x += block.get("scale2", 1) * mlp(block, norm(block["norm2"], x, epsilon))
    return norm(p["norm"], x, epsilon)[:, 0]


def sentiment(p, tokens):
    """DistilBERT, which is post-norm. Token 0 is padding."""
    x = norm(p["norm"], p["words"][tokens] + p["positions"], 1e-12)
    for block in p["blocks"]:
        x = norm(block["norm1"], x + attention(block, x, tokens != 0), 1e-12)
        x = norm(block["norm2"], x + mlp(block, x), 1e-12)
    return dense(p["head"], jax.nn.relu(dense(p["pool"], x[:, 0])))


def layers(weights, prefix, **names):
    """Each of `names` as its weight and bias, or as the one array of that name."""

    def layer(name):
        if name in weights:
            return weights[name]
        return {part: weights[f"{name}.{part}"] for part in ("weight", "bias")}

    return {ours: layer(prefix + theirs) for ours, theirs in names.items()}


def vision_params(weights, prefix, **of_blocks):
    of_blocks |= {name: f"attention.attention.{name}" for name in ("query", "key", "value")}
    blocks = [
        layers(weights, f"{prefix}encoder.layer.{index}.", out="attention.output.dense", **of_blocks)
        for index in range(12)
    ]
    embeddings = {
        "patches": "patch_embeddings.projection",
        "token": "cls_token",
        "positions": "position_embeddings",
    }
    return {
        "blocks": blocks,
        **layers(weights, f"{prefix}embeddings.", **embeddings),
        **layers(weights, prefix, norm="layernorm"),
    }


def photographs(folder, calibrated, scored, mean, deviation):
    """Two sets with no photograph in common, each drawn from the whole folder."""
    paths = sorted(path for path in folder.iterdir() if path.suffix.lower() in (".jpeg", ".jpg", ".png"))
    chosen = np.random.default_rng(0).permutation(len(paths))[: calibrated + scored]
    crops = [ImageOps.fit(Image.open(paths[index]).convert("RGB"), (SIDE, SIDE)) for index in chosen]
    images = ((np.stack(crops) / 255 - mean) / deviation).astype(np.float32)
    return (images[:calibrated],), (images[calibrated:],)


def dinov2(folder, scored):
    weights = load_file(hf_hub_download("facebook/dinov2-small", "model.safetensors"))
    scales = {"scale1": "layer_scale1.lambda1", "scale2": "layer_scale2.lambda1"}
    params = vision_params(weights, "", norm1="norm1", norm2="norm2", fc1="mlp.fc1", fc2="mlp.fc2", **scales)
    # The positions were trained for 37x37 patches, and 224 pixels make 16x16.
    first, grid = params["positions"][:, :1], params["positions"][:, 1:].reshape(37, 37, -1)
    grid = jax.image.resize(grid, (16, 16, grid.shape[2]), "cubic", antialias=False)
    params["positions"] = np.concatenate([first, np.reshape(grid, (1, 256, -1))], axis=1)
    data = photographs(folder, 30, scored, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    return Case(lambda p, images: class_token(p, images, 1e-6), params, *data)


def vit(folder, scored):
    weights = load_file(hf_hub_download("google/vit-base-patch16-224", "model.safetensors"))
    names = {"norm1": "layernorm_before", "norm2": "layernorm_after", "fc1": "intermediate.dense"}
    params = vision_params(weights, "vit.", fc2="output.dense", **names) | layers(
        weights, "", head="classifier"
    )
    data = photographs(folder, 20, scored, 0.5, 0.5)
    return Case(lambda p, images: dense(p["head"], class_token(p, images, 1e-12)), params, *data)


# Model-written. Each subject goes with each verdict, and many verdicts are mixed, so that some logits are close.
SCORED_SUBJECTS = (
    "The film|This novel|Her second album|The hotel|Our dinner|The new phone|His lecture|The play"
)
SCORED_VERDICTS = """was a delight from start to finish|is a dull and clumsy mess|left me cold|is not bad at all
    |has flaws, but it won me over|promised much and delivered little|was about what I expected
    |is slow, yet oddly rewarding|could hardly have been better|is hard to recommend|made my whole week
    |was fine, I suppose|is charming, if a little long|never quite comes together|deserves every prize going
    |was a waste of an evening|is far from perfect|gets better the more you think about it
    |looks lovely and says nothing|is neither good nor terrible|surprised me|will not please everyone
    |is the best that I have come across in years|tries too hard to be clever|does the job"""
CALIBRATION_SUBJECTS = "That documentary|The restaurant next door|My old laptop|Their concert|The sequel"
CALIBRATION_VERDICTS = """is simply wonderful|bored us to tears|works, most of the time|felt cheap and rushed
    |turned out warmer and funnier than anyone had hoped|is nothing special|has a big heart
    |starts well and then falls apart|cost forty pounds|isn't worth the trouble, although parts of it shine"""


def word_pieces(vocabulary, text):
    """BERT's tokens: each word or mark as its longest known start, and then the longest known continuations."""
    for word in re.findall(r"\w+|\S", text.lower()):
        prefix = ""
        while word:
            length = max(n for n in range(1, len(word) + 1) if prefix + word[:n] in vocabulary)
            yield prefix + word[:length]
            word, prefix = word[length:], "##"


def sentences(vocabulary, subjects, verdicts):
    pairs = list(itertools.product(subjects.split("|"), verdicts.split("|")))
    tokens = np.zeros((len(pairs), TOKENS), np.int32)
    for row, (subject, verdict) in zip(tokens, pairs, strict=True):
        pieces = ["[CLS]", *word_pieces(vocabulary, f"{subject} {verdict}."), "[SEP]"]
        row[: len(pieces)] = [vocabulary[piece] for piece in pieces]
    return (tokens,)


def distilbert(folder, scored):
    repository = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    weights = load_file(hf_hub_download(repository, "model.safetensors"))
    names = {name: f"attention.{name[0]}_lin" for name in ("query", "key", "value")}
    names |= {"out": "attention.out_lin", "fc1": "ffn.lin1", "fc2": "ffn.lin2"}
    names |= {"norm1": "sa_layer_norm", "norm2": "output_layer_norm"}
    params = {
        "blocks": [layers(weights, f"distilbert.transformer.layer.{index}.", **names) for index in range(6)],
        "positions": weights["distilbert.embeddings.position_embeddings.weight"][:TOKENS],
        **layers(weights, "distilbert.embeddings.", words="word_embeddings.weight", norm="LayerNorm"),
        **layers(weights, "", pool="pre_classifier", head="classifier"),
    }
    pieces = Path(hf_hub_download(repository, "vocab.txt")).read_text(encoding="utf-8").splitlines()
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    calibration = sentences(vocabulary, CALIBRATION_SUBJECTS, CALIBRATION_VERDICTS)
    return Case(sentiment, params, calibration, sentences(vocabulary, SCORED_SUBJECTS, SCORED_VERDICTS))


MODELS = {"dinov2": dinov2, "vit": vit, "distilbert": distilbert}
