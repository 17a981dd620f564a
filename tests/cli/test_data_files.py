"""Pictures, folders, tables, recordings and raw bytes, and what their values stand for."""

import json
import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image, ImageCms

from qjax import QjaxError, QjaxWarning, export
from qjax.cli.inputs import DataSet
from qjax.cli.values import Meaning, Reading
from qjax.data import read_images
from qjax.graph import Graph, Node, Tensor
from support.command_line import X, convolution, outputs_for
from support.oracles import assert_equal, tflm

PIXELS = (X.astype(int) + 128).astype(np.uint8)
GREY = PIXELS[0, :, :, 0]
STEPS = np.array([[0.5, -1.25, 3], [4, 5.5, -6], [7, 8, 9.75], [1, 2, 1234.5]], np.float32)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def floats(*shape):
    return Tensor("x", (1, *shape), np.float32)


def unit(*shape):
    return Tensor("x", (1, *shape), np.int8, 1 / 255, -128)


def read(path, tensor, **options):
    """What the model would be given. Batches of 2 cross the borders between files."""
    data = DataSet([Path(path)], [tensor], Reading(**options))
    return np.concatenate([x for (x,) in data.batches(2)])


def shown(path, *shape):
    return read(path, Tensor("x", (1, *shape), np.uint8, 1, 0))


def save_picture(path, pixels, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_ink_on_a_transparent_picture_is_on_white(mode):
    opacity = np.where(GREY > 128, 255, 0).astype(np.uint8) if mode == "P" else GREY
    ink = Image.new("RGBA", (4, 4))
    ink.putalpha(Image.fromarray(opacity))
    ink.convert(mode).save("ink.png")
    assert_equal(shown("ink.png", 4, 4)[0], 255 - opacity)


@pytest.mark.parametrize(
    ("name", "stored"),
    [
        ("a.tif", GREY / np.float32(255)),
        ("a.tif", GREY.astype(np.int32)),
        ("a.tif", GREY * np.uint16(257)),
        ("a.png", GREY * np.uint16(257)),
        ("a.pgm", GREY * np.uint16(257)),
    ],
)
def test_a_deep_pictures_type_says_what_is_white(name, stored):
    save_picture(name, stored)
    assert_equal(shown(name, 4, 4, 1)[0, :, :, 0], GREY)


def test_a_picture_beyond_its_white_is_refused():
    save_picture("a.tif", GREY.astype(np.float32))
    with pytest.raises(QjaxError, match="0 is black and 1 is white"):
        shown("a.tif", 4, 4)


def test_pages_are_samples_and_a_picture_is_upright():
    first, *others = map(Image.fromarray, PIXELS)
    first.save("pages.tiff", save_all=True, append_images=others)
    assert_equal(shown("pages.tiff", 4, 4, 3), PIXELS)
    assert_equal(shown("pages.tiff", 3, 4, 4), PIXELS.transpose(0, 3, 1, 2))
    exif = Image.Exif()
    exif[274] = 6
    save_picture("turned.png", np.rot90(PIXELS[0]), exif=exif)
    assert_equal(shown("turned.png", 4, 4, 3), PIXELS[:1])


def test_a_colour_profile_is_applied():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    # This one has red and blue the other way round, under another name.
    swapped = srgb.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "Mine".encode("utf-16-be"))
    for profile, expected in (srgb, PIXELS[0]), (swapped, PIXELS[0, :, :, ::-1]):
        save_picture("a.png", PIXELS[0], icc_profile=profile)
        assert_equal(shown("a.png", 4, 4, 3)[0], expected)


def test_a_folder_is_read_in_natural_order_and_names_what_it_skips(qjax):
    names = ["cat/frame1.png", "cat/frame2.bmp", "cat/Frame10.PNG", "dog/a.jfif", "dog/deep/b.png"]
    for name, pixels in zip(names, PIXELS, strict=True):
        save_picture(f"elsewhere/{name}" if "dog" in name else f"photos/{name}", pixels, format="PNG")
    os.symlink("../elsewhere/dog", "photos/dog")
    os.symlink("..", "photos/cat/up")
    save_picture("photos/.ipynb_checkpoints/c.png", PIXELS[0])
    Path("photos/cat/d.heic").touch()
    assert_equal(outputs_for(qjax, "photos"), tflm(convolution(), X))
    stored = np.load("y.npz")
    assert stored["names"].tolist() == names
    assert stored["classes"][stored["labels"]].tolist() == ["cat"] * 3 + ["dog"] * 2
    _, text, errors = qjax("run", "model.tflite", "-i", "photos", "-o", "y.npy", "--json")
    skipped = [".ipynb_checkpoints", "cat/d.heic", "cat/up"]
    assert ", ".join(skipped) in errors and json.loads(text)["skipped"] == [f"photos/{s}" for s in skipped]
    assert Path("y.names.txt").read_text().split() == names

    with pytest.warns(QjaxWarning, match="d.heic"):
        images, labels, classes = read_images("photos", (4, 4))
    assert_equal(images, PIXELS)
    assert (labels.tolist(), classes) == ([0, 0, 0, 1, 1], ["cat", "dog"])
    save_picture("photos/loose.png", PIXELS[0])
    with pytest.raises(QjaxError, match=r"move loose\.png"):
        read_images("photos", (4, 4))


def test_a_folder_of_arrays_is_not_written_over(qjax):
    Path("dumps").mkdir()
    np.save("dumps/2.npy", X[0])
    np.save("dumps/10.npy", X[1:])
    assert_equal(read("dumps", unit(4, 4, 3)), X)
    assert "also read" in qjax("run", "model.tflite", "-i", "dumps", "-o", "dumps/2.npy")[2]
    np.save("dumps/11.npy", PIXELS)
    assert "must be alike" in qjax("run", "model.tflite", "-i", "dumps")[2]


@pytest.mark.parametrize("divisor", [1, 4], ids=["bright", "dark"])
def test_pixels_are_read_alike_whatever_their_brightness(divisor):
    pixels, tensor = PIXELS // divisor, unit(4, 4, 3)
    expected = (pixels.astype(int) - 128).astype(np.int8)
    np.save("a.npy", pixels)
    assert_equal(read("a.npy", tensor), expected)
    for dtype, advice in (
        (np.int64, "--values pixels"),
        (np.float32, "x / 255 would fit.* --rescale 0.00392157 0"),
    ):
        np.save("a.npy", pixels.astype(dtype))
        with pytest.raises(QjaxError, match=advice):
            read("a.npy", tensor)
        assert_equal(read("a.npy", tensor, values=Meaning.pixels), expected)
        assert_equal(read("a.npy", tensor, rescale=(0.00392157, 0)), expected)


def test_data_outside_the_range():
    digit = np.zeros((1, 8, 8), np.float32)
    digit[0, 3] = 200
    np.save("a.npy", digit)
    with pytest.raises(QjaxError, match="would be clipped"):
        read("a.npy", unit(8, 8))
    assert read("a.npy", unit(8, 8), clip=True).max() == 127
    np.save("a.npy", digit + 0.5)
    with pytest.warns(QjaxWarning, match="12% of the values"):
        read("a.npy", unit(8, 8))
    save_picture("a.png", GREY)
    with pytest.raises(QjaxError, match="--pixel-range 0 1 would fit"):
        read("a.png", unit(8, 8), pixel_range=(0, 255))


def test_axes_of_size_one_may_be_missing():
    np.save("a.npy", X[..., 0])
    assert_equal(read("a.npy", unit(4, 4, 1)), X[..., :1])
    np.savez("a.npz", x=np.asfortranarray(STEPS[:, 0]))
    assert_equal(read("a.npz", floats(1)), STEPS[:, :1])


def test_raw_bytes(qjax):
    for stored, values in (X, None), (PIXELS, Meaning.pixels), (PIXELS / np.float32(255), Meaning.real):
        stored.tofile("a.bin")
        assert_equal(read("a.bin", unit(4, 4, 3), values=values), X)
    X.tofile("a.bin")
    assert qjax("run", "model.tflite", "-i", "a.bin", "-o", "y.bin")[0] == 0
    assert Path("y.bin").read_bytes() == tflm(convolution(), X).tobytes()
    X.ravel()[1:].tofile("a.bin")
    assert "239 bytes, and must have a multiple of 48" in qjax("run", "model.tflite", "-i", "a.bin")[2]


def lines(separator=",", point=".", before="", after=""):
    rows = (separator.join(str(value).replace(".", point) for value in row) for row in STEPS)
    return "".join(f"{before}{row}{after}\n" for row in rows)


TABLES = {
    "plain": lines(),
    "header": "x,y,z\n" + lines(),
    "title": "Run 7\nExported,2024\n\nx,y,z\ng,g,g\n" + lines(after="\n,,"),
    "semicolons": "sep=;\nx;y;z\n" + lines(";", ",", after=";"),
    "tabs": "a title, with commas\n" + lines("\t", ","),
    "spaces": "# x y z\n" + lines("   ", before=" "),
    "quoted": lines('","', ",", '"', '"'),
    "margin": ",x,y,z\n" + lines(before=","),
    "pandas": "0,1,2\n" + lines(),
    "pandas with its index": ",0,1,2\n" + lines(before="7,"),
    "minus signs": lines().replace("-", "\N{MINUS SIGN}"),
    "a long title": "Walking, left wrist, 50, Hz\n" + lines(),
    "joined": "x,y,z\n" + lines().replace("\n", "\nx,y,z\n", 1),
}


@pytest.mark.parametrize("kind", TABLES)
def test_a_table_reads_alike_in_every_form(kind):
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        Path("a.csv").write_text(TABLES[kind], encoding, newline="\r\n")
        assert_equal(read("a.csv", floats(3)), STEPS)
    assert_equal(read("a.csv", floats(2, 3)), STEPS.reshape(2, 2, 3))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,oops,3\n" + lines(), "line 1, column 2, holds 'oops'"),
        ("1,2\n" + lines(), "line 1, column 3, is empty"),
        (lines() + "#DIV/0!,2,3", "line 5, column 1"),
        ("x,y,z\nn/a,n/a,n/a\n" + lines(), "line 2, column 1"),
        ("0,1,2,3,4,5,6,7\n5,5,5,5,5,5,5,5", "header or data"),
        (lines() + "1,nan,3", "line 5, column 2"),
        (lines() + "1,2,3,4", "line 5, has 4 cells"),
        (lines() + '1,"1,234",3', "thousands"),
        ("1,234\t2\t3", "decimals or thousands"),
        ("t,x,y,z\n" + lines(before="0,"), r"4 column\(s\) \(t, x, y, z\).*--columns"),
        ("x,y,z\n", "no numbers"),
    ],
)
def test_a_doubtful_table_is_refused(text, message):
    Path("a.csv").write_text(text)
    with pytest.raises(QjaxError, match=message):
        read("a.csv", floats(3))


def test_columns_and_whole_numbers_in_a_table():
    Path("a.csv").write_text("time,x,y,z,label\n" + lines(before="2024-01-02 10:00,", after=",walking"))
    assert_equal(read("a.csv", floats(3), columns="2-4"), STEPS)
    assert_equal(read("a.csv", floats(2), columns="z, x"), STEPS[:, [2, 0]])
    Path("a.csv").write_text("1,0,1\n")
    assert read("a.csv", unit(3)).tolist() == [[127, -128, 127]]
    assert read("a.csv", unit(3), values=Meaning.integers).tolist() == [[1, 0, 1]]
    assert read("a.csv", Tensor("tokens", (1, 3), np.int32)).tolist() == [[1, 0, 1]]


def test_recordings():
    pcm = X.reshape(-1, 2)[:20].astype(np.int16) * 256
    real = pcm / np.float32(32768)
    for subtype in ("PCM_U8", "PCM_16", "PCM_24", "FLOAT"):
        soundfile.write("a.wav", real if subtype == "FLOAT" else pcm, 8000, subtype)
        assert_equal(read("a.wav", floats(20, 2))[0], real)
    assert_equal(read("a.wav", floats(2, 20))[0], real.T)
    assert_equal(read("a.wav", Tensor("pcm", (1, 20, 2), np.int16))[0], pcm)
    assert_equal(read("a.wav", floats(8, 1)), np.pad(real.mean(1), (0, 4)).reshape(3, 8, 1))
    counts = Tensor("counts", (1, 20, 2), np.int16, 1, 0)
    with pytest.raises(QjaxError, match="--rescale 32768 0"):
        read("a.wav", counts)
    assert_equal(read("a.wav", counts, rescale=(32768, 0))[0], pcm)
    with pytest.raises(QjaxError, match="spectrogram"):
        read("a.wav", floats(49, 10, 1))
    soundfile.write("b.wav", pcm, 16000)
    with pytest.raises(QjaxError, match=r"8000 Hz.*16000 Hz"):
        read(".", floats(20))


@pytest.mark.parametrize("name", [pytest.param("a.npy", marks=pytest.mark.slow), "a.npz"])
def test_ten_times_the_samples_take_no_more_memory(name, qjax, monkeypatch):
    """Python's tracer sees NumPy's arrays and all buffers of files."""
    monkeypatch.setattr("qjax.cli.running.LARGEST_BATCH", 16)
    x, y = (Tensor(name, (1, 1 << 14), np.int8, 1 / 255, -128) for name in "xy")
    export.save(Graph([x], [y], [Node("RELU", [x], [y])]), "wide.tflite")
    peaks = []
    for count in (40, 400):
        data = np.resize(PIXELS / np.float32(255), (count, x.size))
        (np.save if name == "a.npy" else np.savez)(name, data)
        tracemalloc.start()
        status = qjax("run", "wide.tflite", "-i", name, "-o", "y.npz")[0]
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert status == 0
        assert_equal(np.load("y.npz")["y"], np.resize(X, data.shape))
    assert peaks[1] < peaks[0] + 360 * y.size / 4
